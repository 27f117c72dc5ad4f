"""GPU operations: fused Triton kernels, side streams and CUDA graphs. Only the `*_kernel` modules import Triton."""
