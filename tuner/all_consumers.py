"""Lists the consumers. A new consumer needs its own package and one entry here."""

from collections.abc import Collection

from tuner.aiter.consumer import Aiter
from tuner.consumers.base import Consumer
from tuner.consumers.dispatch import Dispatch
from tuner.consumers.tunableop import TunableOp
from tuner.triton_moe.consumer import SglangTritonMoe, VllmTritonMoe

CONSUMERS: dict[str, type[Consumer]] = {
    kind.name: kind
    for kind in (
        Dispatch,
        Aiter,
        TunableOp,
        VllmTritonMoe,
        SglangTritonMoe,
    )
}


def consumers_for(name: str | None, backends: Collection[str] | None) -> list[Consumer]:
    """Returns the consumer that `--for` names, or else those that a plain run tunes."""
    if name:
        return [CONSUMERS[name]()]
    consumers = (kind() for kind in CONSUMERS.values())
    return [consumer for consumer in consumers if consumer.joins_by_default(backends)]
