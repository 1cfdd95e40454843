"""Writes the JSON files from which vLLM or SGLang reads its Triton MoE configs, for an export.

A file maps token counts (its keys) to configs. The server takes the config of the nearest key, so a
file decides every batch size, including the sizes at which we found nothing better.

For example, we tune at 48, 64 and 96 tokens, so the result at 64 stands for batches of 57 to 80.
Say that we beat the server only at 64. A file with just that key would give our config to every
batch. So the keys 57 and 80 get our config too, and 56 and 81 get the configs that the server runs
without our file. In general, each range of sizes with one config has a key at both of its ends.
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
    """Returns the text of one layer's config files, by file name.

    `winners` maps each token count at which we beat the server's config to our kernel's name. A
    layer's two GEMMs are its stages, and each stage in `server.tuned_stages` has its own file.
    """

    @functools.cache
    def configs_at(tokens: int) -> list[Config]:
        """Returns each stage's config at this batch size: our winner's, or else the server's."""
        if kernel := winners.get(nearest_tuned(tokens)):
            return configs.configs_of(server, kernel)
        return server.existing_configs(layer.resized(tokens), device)

    # The keys go where the config changes. To find those places, probe one size in each range: the
    # last batch that each tuned size stands for (`LAST_SERVED`, such as 80 for 64), and each key of
    # the server's shipped files.
    probes = {1, *LAST_SERVED}
    for stage in server.tuned_stages:
        probes.update(server.shipped_configs(layer, device, stage))
    keys = sorted({1, *winners, *_range_ends(configs_at, sorted(probes))})

    # An AMD card's name may have a suffix such as `_VF`, and each name needs a copy of the file.
    editions = server.card_name_suffixes if device.is_amd else ("",)
    files = {}
    for index, stage in enumerate(server.tuned_stages):
        config_by_key = {str(key): configs_at(key)[index] for key in keys}
        text = json.dumps(config_by_key, indent=4) + "\n"
        for edition in editions:
            files[server.file_name(layer, device, stage, edition)] = text
    return files


def export_part(name: str, server: MoeServer, files: Mapping[str, str]) -> Part:
    """Returns the part of an export that holds these files, in a folder called `name`.

    `apply.sh` passes the part's settings to `hook`, which points the server at that folder.
    """
    if not files:
        return Part(name)
    text_by_path = server.config_folder(files)
    settings = {
        "package": server.package,
        "release": hook.installed_release(server.package),
        "variable": server.variable,
        "folder": name,
    }
    texts = {f"{name}/{path}": text for path, text in text_by_path.items()}
    return Part(name, texts, hook=hook, settings=settings)


def _range_ends(configs_at: Callable[[int], object], probes: Iterable[int]) -> list[int]:
    """Returns the sizes on both sides of each change of config, such as 56 and 57.

    Wherever two neighbouring `probes` have different configs, it bisects the gap between them.
    """
    ends = []
    for low, high in itertools.pairwise(probes):
        if configs_at(low) == configs_at(high):
            continue
        if high == low + 1:
            ends += [low, high]
        else:
            middle = (low + high) // 2
            ends += _range_ends(configs_at, [low, middle, high])
    return ends
