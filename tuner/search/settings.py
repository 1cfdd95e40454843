"""Holds the numbers that steer a search, each with its unit and its reason."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SearchSettings:
    """How widely a run searches, and how it shares its GPUs. Counts are for one shape."""

    # Screening

    pool: int = 300
    """Candidates of each family, by estimate, among which the guided search chooses."""
    max_timed: int = 16
    """The candidates that are timed for each family. In replays, timing more gained nothing."""
    max_timed_narrowed: int = 32
    """The candidates that are timed over all families, if a consumer narrows the space. Such a
    consumer has few families, and its own kernels have no cost model to guide the search."""
    max_tried: int = 60
    """Candidates after which a search gives up, counting those that failed."""
    first_batch: int = 7
    """The size of the first batch, for a family that has no proven kernels."""
    later_batch: int = 4
    """The candidates in each later step. They compile together, so a smaller step saves little."""
    exhaustive_batch: int = 256
    """Candidates that an exhaustive search compiles ahead of the GPU."""
    min_improvement: float = 0.002
    """The expected gain, as a share of the best time, under which a candidate is not timed."""
    built_bonus: float = 1.5
    """The factor on the expected gain of a kernel that a neighbouring shape has built. In replays,
    a factor of 30 saves up to a third of the builds, but the worst shape ends 2% slower."""
    hopeless: float = 1.2
    """A candidate gets no more samples if its first sample is this many times the best time."""

    # Stages. A plan is one way to cut a problem into stages. The model barely tells the best plans
    # apart, so each gets a few timings, called a glance, and the fastest plan is chosen.

    stage_plans: int = 2
    """Ways of cutting a problem into stages that get a glance."""
    timed_at_a_glance: int = 2
    """Candidates that are timed for each stage of those plans."""
    timed_in_a_stage: int = 6
    """Candidates that are timed for each stage of the best plan."""

    # The run-off

    finalists: int = 4
    """The most candidates of one consumer that meet its row and its default in the run-off."""
    finalist_margin: float = 1.06
    """A finalist's screening time is at most this many times the best."""

    # Learning from other shapes

    nearest_shapes: int = 8
    """Shapes whose timings correct the ranking."""
    samples_per_shape: int = 24
    """The fastest timings of each of those shapes that are used."""
    nearest_winners: int = 2
    """Rows of nearby shapes whose kernels are timed in any case."""
    max_winner_distance: float = 1.5
    """How far such a row's sizes may be from the shape's, as a distance between their log2."""
    nearest_weight_shapes: int = 8
    """The weight shapes near each tuned shape whose rows are read to find those winners."""

    # Sharing the GPUs

    races_per_gpu: int = 4
    """Races that run at once on a GPU. While one waits for compiles, the others keep it busy."""
    stagger_s: float = 0.025
    """Seconds between the starts of two races. Races that start together also end together, and
    the GPU then idles while the next ones rank their candidates."""
    max_gpu_faults: int = 3
    """Shapes that crash on a GPU and then work on another, before that GPU is dropped."""
    shared_pause_s: float = 5
    """Seconds for which a GPU is left alone after another process was found on it."""
    max_pauses: int = 24
    """Such pauses in a row, after which the GPU is dropped."""
    slow_preparation_s: float = 15
    """Seconds after which a library's first call is taken to be compiling, and is announced."""
    discovery_budget_share: float = 0.25
    """The share of a budget that a library's own search may take for one shape."""

    # Saving. A save rewrites whole files, so the shapes that finish meanwhile share the next one.

    save_interval_s: float = 1
    """The least number of seconds between two saves."""
    max_saving_share: float = 0.1
    """The share of the driver's time that saving a large table may take."""

    # Predicting without a GPU

    max_compiled: int = 12
    """Candidates that are compiled in the search for one that does not spill."""
    spill_penalty: float = 0.005
    """The share of the time that each spilled register is taken to cost. It is a guess."""
    shared_bonus: float = 0.97
    """The factor on the estimate of a kernel that another shape builds.

    The discount is smaller than the cost model's error.
    """


DEFAULTS = SearchSettings()
