"""Array operations that need no compiling of their own.

CuPy compiles a kernel for each operation, type and layout, and a fit's array code meets over a hundred. The few kernels
here take all three as arguments.
"""
