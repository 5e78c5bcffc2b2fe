"""Real training in pieces, on CUDA or the CPU. Nothing here loads the virtual GPU."""
