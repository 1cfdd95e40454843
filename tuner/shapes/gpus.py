"""Describes the GPU that a log, a trace or a recording was made on.

A file may give only some facts about its GPU, such as the count of CUs. Commands compare the facts
with a `Device`, to choose a default target and to warn when a file comes from another GPU.
"""

from dataclasses import dataclass

from tuner.devices import CARDS, Device


@dataclass(frozen=True)
class SourceGpu:
    """What a file says about its GPU. A field that the file does not give is empty or 0."""

    name: str = ""
    gfx: str = ""
    cu_num: int = 0

    def could_be(self, device: Device) -> bool:
        """Returns whether everything that the file says is true of `device`."""
        model, device_model = _model_in(self.name), _model_in(device.card)
        return (
            self.gfx in ("", device.gfx)
            and self.cu_num in (0, device.cu_num)
            and (not model or not device_model or model == device_model)
        )

    def __str__(self) -> str:
        description = f"a {self.gfx} GPU" if self.gfx else "a GPU"
        name = self.name or description
        return f"{name} with {self.cu_num} CUs" if self.cu_num else name


def _model_in(name: str) -> str:
    """Returns `MI300X` for `AMD Instinct MI300X`, or an empty string for an unknown card."""
    for device in CARDS.values():
        if device.card in name.upper():
            return device.card
    return ""
