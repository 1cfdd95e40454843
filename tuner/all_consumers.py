"""Lists the consumers, which are the programs that read a tuned table to choose their kernels.

A new consumer needs its own package and one entry in `CONSUMERS`.
"""

from collections.abc import Collection

from tuner.aiter.consumer import Aiter
from tuner.consumers.base import Consumer
from tuner.consumers.dispatch import Dispatch
from tuner.consumers.tunableop import TunableOp
from tuner.triton_moe.consumer import SglangTritonMoe, VllmTritonMoe

CONSUMERS: dict[str, type[Consumer]] = {
    consumer_class.name: consumer_class
    for consumer_class in (
        Dispatch,
        Aiter,
        TunableOp,
        VllmTritonMoe,
        SglangTritonMoe,
    )
}


def consumers_for(name: str | None, backends: Collection[str] | None) -> list[Consumer]:
    """Returns the consumer called `name`, or the default consumers if `name` is None.

    `name` is the value of `--for`. `backends` is the value of `--backend`, from which each
    consumer decides whether it is tuned by default.
    """
    if name:
        return [CONSUMERS[name]()]
    consumers = (consumer_class() for consumer_class in CONSUMERS.values())
    return [consumer for consumer in consumers if consumer.is_tuned_by_default(backends)]
