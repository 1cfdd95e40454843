"""Records the GEMM and MoE calls of a running server. `tuner.shapes.recordings` reads the file."""
