"""Tunes the Triton MoE kernels of vLLM and SGLang, and writes the JSON files that they read."""
