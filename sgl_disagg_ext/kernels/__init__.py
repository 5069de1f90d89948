"""Copy and digest, for host memory and for CUDA."""
