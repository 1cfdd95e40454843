"""Remembers the models that a results folder was tuned for, so that a report can show savings.

A workload is the shapes that come from one model, log or list, such as `llama-70b tp8`. A tuning
run calls `remember`, which writes a JSON file for each workload into the results' state folder. The
report calls `recall` to get the shapes back, and estimates the time of a forward pass from them.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tuner.build.recipe import content_hash
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.files import read_json_object, write_atomically
from tuner.ops import OPS
from tuner.shapes.config import MAX_CONFIG_BYTES, ModelConfig
from tuner.shapes.model import model_shapes
from tuner.shapes.shape import DEFAULT_TOKENS, Options, Shape, parse_server
from tuner.shapes.sources import SourceKind, SourceShapes
from tuner.shapes.unknown_models import UNKNOWN_MODEL
from tuner.tables.layout import STATE_FOLDER, state_dir

_FOLDER = "models"
# The fields of `Options` that are stored with a model, because they decide its shapes.
_SERVING_OPTIONS = ("tp", "dp", "ep", "fuse_shared", "uses_aiter", "dtype", "scale", "preshuffle")
_REMEDY = "delete the file, which only the report reads"


def remember(results: Path, workloads: Iterable[SourceShapes]) -> None:
    """Writes a file for each workload that can be stored, replacing any of the same name."""
    for workload in workloads:
        if document := _as_document(workload):
            path = state_dir(results) / _FOLDER / f"{content_hash(workload.name)[:16]}.json"
            write_atomically(path, json.dumps(document), durable=False)


def recall(results: Path, device: Device) -> list[SourceShapes]:
    """Returns the stored workloads for a device, in the order of their names."""
    paths = (results / STATE_FOLDER / _FOLDER).glob("*.json")
    workloads = []
    for path in paths:
        try:
            workloads.append(_read(path, device))
        except TuneError as error:
            # If `tune` does not know a config's `model_type`, it checks its guess at the layers
            # against `transformers`. The check fails here if this Python lacks that package, or if
            # an old `tune` stored the model without checking. The model is then skipped.
            if error.reason.code != UNKNOWN_MODEL:
                raise
    return sorted(workloads, key=lambda workload: workload.name)


def _as_document(workload: SourceShapes) -> dict[str, Any] | None:
    """Returns the content of a workload's file, or None if the workload cannot be stored."""
    if workload.model:
        # A model's shapes depend on the GPU, so its config is stored instead of its shapes.
        config, options = workload.model
        return {
            "name": workload.name,
            "config": config.fields,
            "options": {name: getattr(options, name) for name in _SERVING_OPTIONS},
            "server": options.server,
        }
    if workload.server:
        return None  # these shapes have the server's routes, which the file has no place for
    if not all(shape.layer for shape in workload.shapes):
        return None  # shapes without layer names might not be a model's forward pass
    shapes = [
        [shape.problem.op, shape.problem.cells(), shape.calls, shape.layer]
        for shape in workload.shapes
    ]
    return {"name": workload.name, "shapes": shapes}


def _read(path: Path, device: Device) -> SourceShapes:
    """Returns the workload in one file. A model's shapes are derived anew for `device`."""
    document = read_json_object(path, 2 * MAX_CONFIG_BYTES, _REMEDY)
    try:
        if "shapes" in document:
            shapes = [
                Shape(OPS[op].from_cells(cells, str(path)), int(calls), str(layer))
                for op, cells, calls, layer in document["shapes"]
            ]
            return SourceShapes(str(document["name"]), SourceKind.LIST, shapes)
        # A file from an old `tune` may name a server inside "options", although that run did not
        # tune the server's shapes. So the top-level "server" overrides it, even with None.
        server = parse_server(document["server"]) if document.get("server") else None
        serving = document["options"] | {"server": server}
        options = Options(**serving, device=lambda: device)
        config = ModelConfig(document["config"], str(path))
        shapes = model_shapes(config, options, serving["tp"], DEFAULT_TOKENS, note=lambda _: None)
        return SourceShapes(str(document["name"]), SourceKind.CONFIG, shapes, server=server)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TuneError(f"{path} is damaged ({error}); {_REMEDY}") from None
