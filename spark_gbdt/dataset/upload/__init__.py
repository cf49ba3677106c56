"""Takes Arrow batches to the GPU as they arrive."""
