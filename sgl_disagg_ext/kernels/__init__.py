"""Pack, scatter and digest, for host memory and for CUDA."""
