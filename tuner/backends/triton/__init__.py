"""Our own Triton kernels, in `instances/triton`. They run on AMD and NVIDIA."""


def warm_up() -> None:
    """Triton's first compile in a process takes a second longer than the rest."""
    from tuner.backends.triton.recipe import TritonRecipe, is_installed

    if is_installed():
        sizes = {"SLICES": 1, "BLOCK": 128, "MULTIPLE": 1}
        TritonRecipe.compile([TritonRecipe.of("sm90", "tiles.add_slices", ("fp32",) * 2, **sizes)])
