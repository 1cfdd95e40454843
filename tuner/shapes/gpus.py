"""The GPU that a log, a trace or a recording was made on."""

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
        name = self.name or (f"a {self.gfx} GPU" if self.gfx else "a GPU")
        return f"{name} with {self.cu_num} CUs" if self.cu_num else name


def _model_in(name: str) -> str:
    """Returns `MI300X` for `AMD Instinct MI300X`, and nothing for a card that we do not know."""
    return next((card.card for card in CARDS.values() if card.card in name.upper()), "")
