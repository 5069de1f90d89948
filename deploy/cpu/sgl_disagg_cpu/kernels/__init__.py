"""PyTorch versions of the GPU kernels that models call. They compute in float32."""
