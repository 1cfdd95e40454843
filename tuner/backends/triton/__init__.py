"""Our own Triton kernels, in `instances/triton`. They run on AMD and NVIDIA."""
