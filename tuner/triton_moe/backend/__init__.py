"""The servers' own Triton MoE kernels, as families that a race can search."""
