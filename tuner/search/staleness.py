"""Whether a row's time still describes what would run on a card."""

from tuner.build.recipe import recipes_id
from tuner.devices import Card
from tuner.kernels import registry
from tuner.tables.row import Row
from tuner.values import StrEnum


class Need(StrEnum):
    """Why a shape has to be timed."""

    MISSING = "no usable row"
    CARD = "timed on another card"
    DRIVER = "the driver changed"
    TOOLCHAIN = "the compiler or CK changed"
    SOURCE = "the kernel's source changed"


def need_of(row: Row | None, card: Card) -> Need | None:
    """None for a row that is current."""
    device = card.device
    if not (row and row.time_us) or registry.objection(row.problem, device, row.candidate):
        return Need.MISSING
    if row["card"] != device.card:
        return Need.CARD
    if row["driver"] != card.driver:
        return Need.DRIVER
    family = registry.family_of(row.problem, device, row.candidate)
    recipes = family.recipes(row.problem, device, row.candidate)
    if recipes and row["toolchain"] != recipes[0].toolchain():
        return Need.TOOLCHAIN
    return Need.SOURCE if recipes and row["build"] != recipes_id(recipes) else None
