"""Translates the id of the GPU that Ray granted to an actor into torch's device index."""

from collections.abc import Mapping

from tuner.errors import TuneError

# HIP obeys the first of these variables that is set.
VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")


def index_of_granted(granted: int | str, environment: Mapping[str, str]) -> int:
    """Returns torch's index for an id from `ray.get_gpu_ids()`.

    Ray usually hides the other GPUs from an actor, and then the index is 0. If they stay visible,
    the index is the id's position: with HIP_VISIBLE_DEVICES=4,5,6, the id "5" is index 1. They stay
    visible in two cases:

    - RAY_EXPERIMENTAL_NOSET_HIP_VISIBLE_DEVICES is set.
    - Ray lacks `amdsmi`, and so sets only CUDA_VISIBLE_DEVICES. HIP_VISIBLE_DEVICES overrides that.

    Args:
        granted: An int is an index into the node's visible GPUs. A str is an entry of the list
            that Ray found in one of `VARIABLES` when it started.
        environment: The actor's variables.
    """
    set_variables = [name for name in VARIABLES if environment.get(name)]
    if not set_variables:
        return int(granted)
    name = set_variables[0]
    visible = environment[name].split(",")
    if len(visible) == 1:
        return 0
    if isinstance(granted, int):
        return granted
    if granted not in visible:
        raise TuneError(
            f"Ray granted GPU {granted}, but {name} is '{environment[name]}'; "
            f"set only one of {' and '.join(VARIABLES)} before `ray start`"
        )
    return visible.index(granted)
