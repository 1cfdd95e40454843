"""Writes the JSON files from which a server reads its Triton MoE configs.

A server takes the config of the nearest key, so a file decides every batch size. Each range of
sizes with one config has a key at both of its ends. If we won only at 64 tokens, the keys 57 and
80 hold our config, and 56 and 81 hold the configs that the server runs at those sizes today.
"""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Mapping

from tuner.devices import Device
from tuner.export.folder import Part
from tuner.ops.moe import Moe
from tuner.triton_moe import configs, hook
from tuner.triton_moe.servers import Config, MoeServer
from tuner.triton_moe.sizes import LAST_SERVED, nearest_tuned


def layer_files(
    server: MoeServer, layer: Moe, device: Device, winners: Mapping[int, str]
) -> dict[str, str]:
    """Returns the text of a layer's files by name. `winners` has the kernel of each size we won."""

    @functools.cache
    def configs_at(tokens: int) -> list[Config]:
        if kernel := winners.get(nearest_tuned(tokens)):
            return configs.configs_of(server, kernel)
        return server.todays_configs(layer.resized(tokens), device)

    shipped_sizes = (server.shipped_configs(layer, device, stage) for stage in server.tuned_stages)
    probes = sorted({1, *LAST_SERVED, *itertools.chain(*shipped_sizes)})
    keys = sorted({1, *winners, *_range_ends(configs_at, probes)})
    files = {}
    for place, stage in enumerate(server.tuned_stages):
        text = json.dumps({str(key): configs_at(key)[place] for key in keys}, indent=4) + "\n"
        for edition in server.card_editions if device.is_amd else ("",):
            files[server.file_name(layer, device, stage, edition)] = text
    return files


def export_part(name: str, server: MoeServer, files: Mapping[str, str]) -> Part:
    """Returns the part of an export that holds these files, and makes the server read them."""
    if not files:
        return Part(name)
    in_folder = server.config_folder(files)
    settings = {
        "package": server.package,
        "release": hook.installed_release(server.package),
        "variable": server.variable,
        "folder": name,
    }
    texts = {f"{name}/{path}": text for path, text in in_folder.items()}
    return Part(name, texts, hook=hook, settings=settings)


def _range_ends(configs_at: Callable[[int], object], probes: Iterable[int]) -> list[int]:
    """Returns the two sizes at each change of config, which it finds by bisecting the probes."""
    ends = []
    for low, high in itertools.pairwise(probes):
        if configs_at(low) == configs_at(high):
            continue
        middle = (low + high) // 2
        ends += [low, high] if middle == low else _range_ends(configs_at, [low, middle, high])
    return ends
