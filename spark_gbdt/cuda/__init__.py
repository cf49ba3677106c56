"""The CUDA back end: kernels in .cu files, launched through CuPy."""
