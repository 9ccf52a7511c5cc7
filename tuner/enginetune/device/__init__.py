"""The hardware: what is present, its memory, and CUDA streams, buffers and graphs."""
