"""Decides whether a table's row is still current, or must be timed again.

A row goes stale when, for example, the GPU's driver, the compiler or the kernel's source changes.
Nightly runs use `why_stale` to choose their shapes, and a resumed run uses it to check its earlier
rows. A row's baseline is the kernel that its consumer, such as AITER, runs without the row.
"""

from tuner.build.recipe import content_hash, recipes_id
from tuner.consumers.base import Consumer
from tuner.devices import Card
from tuner.kernels import registry
from tuner.kernels.candidate import Candidate
from tuner.ops.problem import Problem
from tuner.tables.row import Row, RowStatus
from tuner.tables.trust import row_error
from tuner.values import StrEnum


class Need(StrEnum):
    """Why a shape has to be timed."""

    MISSING = "no usable row"
    BORROWED = "never timed on this card"
    CUT_SHORT = "a fault cut its search short"
    NARROW = "its search was narrower"
    DRIVER = "the driver changed"
    TOOLCHAIN = "the compiler or CK changed"
    SOURCE = "the kernel's source changed"
    BASELINE = "its baseline changed"
    SLOW = "verification found it slow"
    ASKED = "asked for"

    @property
    def needs_search(self) -> bool:
        """Whether other kernels must be tried. If not, only the row and its baseline are timed."""
        return self not in (Need.BASELINE, Need.SLOW)


def why_stale(row: Row, consumer: Consumer, card: Card) -> Need | None:
    """Returns why a row that was timed on this GPU model is stale, or None if it is current.

    If the GPU is not present, `card.driver` is empty, and the row's driver is not compared.
    """
    problem, device = row.problem, card.device
    if row_error(row) or consumer.why_cannot_run(problem, device, row.candidate):
        return Need.MISSING
    if row["cut_short"]:
        return Need.CUT_SHORT
    if need := why_environment_changed(row, card):
        return need
    if row.status is RowStatus.SLOW:
        return Need.SLOW
    version = consumer.baseline_version(problem, device)
    return Need.BASELINE if version and row["baseline_version"] != version else None


def why_environment_changed(row: Row, card: Card) -> Need | None:
    """Returns what has changed since the row was timed: driver, toolchain or kernel source.

    A change of the GPU's libraries counts as a change of the driver. None means no change.
    """
    has_other_libraries = row["libraries"] not in ("", card.libraries)
    if card.driver and (row["driver"] != card.driver or has_other_libraries):
        return Need.DRIVER
    family = registry.family_of(row.problem, card.device, row.candidate)
    if family.why_unavailable():  # this machine could not compile the kernel to time it again
        return None
    recipes = family.recipes(row.problem, card.device, row.candidate)
    if not recipes:  # a library's kernel is not compiled here
        return None
    if row["toolchain"] != recipes[0].toolchain():
        return Need.TOOLCHAIN
    return Need.SOURCE if row["build"] != recipes_id(recipes) else None


def current_build(consumer: Consumer, problem: Problem, card: Card, candidate: Candidate) -> str:
    """Returns the `build` column that this kernel's row would get here, without compiling.

    A library's kernel is not compiled here, so its `build` is a hash of the libraries' versions.
    """
    family = registry.family_of(problem, card.device, candidate)
    if recipes := family.recipes(problem, card.device, candidate):
        return recipes_id(recipes)
    return content_hash(card.driver, card.libraries, consumer.release())[:12]
