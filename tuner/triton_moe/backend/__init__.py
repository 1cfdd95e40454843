"""Compiles and times the Triton MoE kernels of vLLM and SGLang, with configs that we choose."""
