"""Lists the token counts at which vLLM and SGLang run a model with their default flags."""

_STEPS = (*range(8, 256, 8), *range(256, 513, 16))
GRAPH_SIZES = {"vllm": (1, 2, 4, *_STEPS), "sglang": (1, 2, 4, 12, *_STEPS)}
"""The batch sizes for which a server captures a graph. It pads a decode batch up to one of them."""
PREFILL_SIZES = (1024, 2048, 4096, 8192, 16384)
"""A prefill can have any size up to 16,384 tokens, and these sizes are tuned as samples."""

# For gpt-oss, vLLM also captures graphs at these sizes.
_VLLM_GPT_OSS = (*range(1, 7), *range(8, 17, 2), *range(20, 49, 4), *range(512, 1025, 16))


def served_sizes(server: str, model_type: str = "") -> tuple[int, ...]:
    """Returns the token counts of the server's graphs and of its prefills, in ascending order."""
    extra = _VLLM_GPT_OSS if (server, model_type) == ("vllm", "gpt_oss") else ()
    return tuple(sorted({*GRAPH_SIZES[server], *extra, *PREFILL_SIZES}))
