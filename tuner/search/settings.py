"""Defines the parameters of the kernel search, each with its unit and its reason.

The tuning of one shape is a race. A race screens (briefly times) candidates, and then times the
finalists at length in a run-off. A family is one backend's kernels for one kind of problem. A
consumer is a reader of the tuned table, such as AITER. The "replays" cited below are runs of the
search against recorded timings.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchSettings:
    """How widely a run searches, and how it shares its GPUs. Counts are for one shape."""

    # Screening

    pool: int = 300
    """The guided search chooses among this many of each family's best candidates by estimate."""
    max_timed: int = 16
    """The candidates that are timed for each family. In replays, timing more gained nothing."""
    max_timed_narrowed: int = 32
    """Replaces `max_timed` for a consumer that can run only some kernels, and counts all families
    together. Such a consumer has few families, and its own kernels have no cost model."""
    max_tried: int = 60
    """A search stops once it has tried this many candidates, including those that failed."""
    first_batch: int = 7
    """The size of the first batch, for a family whose cost model lists no past winners."""
    later_batch: int = 4
    """The size of each later batch. Its kernels compile together, so fewer would save little."""
    exhaustive_batch: int = 256
    """Candidates that an exhaustive search compiles ahead of the GPU."""
    min_improvement: float = 0.002
    """A candidate is timed only if its expected gain is at least this share of the best time."""
    built_bonus: float = 1.5
    """Multiplies the expected gain of a kernel that a similar shape has compiled. In replays,
    a factor of 30 saves up to a third of the builds, but the worst shape is 2% slower."""
    hopeless_ratio: float = 1.2
    """A candidate gets no more samples if its first sample is this many times the best time."""

    # Stages. A plan is one way to cut a problem into stages, such as a MoE layer's two GEMMs at one
    # `block_m`. The cost model barely tells the best plans apart, so each plan gets a few timings,
    # called a glance, and the fastest plan is chosen.

    stage_plans: int = 2
    """The number of best-ranked plans that get a glance."""
    timed_at_a_glance: int = 2
    """Candidates that are timed for each stage during a glance."""
    timed_in_a_stage: int = 6
    """Candidates that are timed for each stage of the best plan."""

    # The run-off

    finalists: int = 4
    """The most finalists for one consumer. Its current kernel and its default are timed as well."""
    finalist_margin: float = 1.06
    """A finalist's screening time is at most this many times the best."""

    # Learning from other shapes

    nearest_shapes: int = 8
    """The number of similar shapes whose timings correct the cost model's ranking."""
    samples_per_shape: int = 24
    """How many of each similar shape's fastest timings are used."""
    nearest_winners: int = 2
    """The kernels of this many of the nearest tuned rows are always timed."""
    max_winner_distance: float = 1.5
    """How far a nearby shape may be, in log2 of its sizes. Doubling one size is a distance of 1."""
    nearest_weight_shapes: int = 8
    """How many of the nearest weight shapes (N, K) are read from a table to find nearby rows."""

    # Sharing the GPUs

    races_per_gpu: int = 4
    """Races that run at once on a GPU. While one waits for compiles, the others keep it busy."""
    stagger_s: float = 0.025
    """Seconds between the starts of two races. Races that start together also end together, and
    the GPU then idles while the next ones rank their candidates."""
    max_gpu_faults: int = 3
    """A GPU is dropped once this many shapes have crashed on it and then worked on another GPU."""
    shared_pause_s: float = 5
    """Seconds for which a GPU is left alone after another process was found on it."""
    max_pauses: int = 24
    """Pauses of `shared_pause_s` in a row, after which the GPU is dropped."""
    slow_preparation_s: float = 15
    """If a library's first call takes this many seconds, the user is told that it is compiling."""
    discovery_budget_share: float = 0.25
    """The share of a budget that a library's own search may take for one shape."""

    # Saving. A save rewrites whole files, so the shapes that finish meanwhile share the next one.

    save_interval_s: float = 1
    """The least number of seconds between two saves."""
    max_saving_share: float = 0.1
    """The share of the driver's time that saving a large table may take."""

    # Predicting without a GPU

    max_compiled: int = 12
    """The most candidates of each family that are compiled to find one that does not spill."""
    spill_penalty: float = 0.005
    """The share of the time that each spilled register is taken to cost. It is a guess."""
    reuse_discount: float = 0.97
    """The factor on the estimate of a kernel that another shape has chosen.

    The discount favours reusing a build, and is smaller than the cost model's error.
    """


DEFAULTS = SearchSettings()
