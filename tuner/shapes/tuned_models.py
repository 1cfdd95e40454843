"""Remembers the models that a results folder was tuned for, so that a report can show savings.

A workload is the shapes of one source, such as `llama-70b tp8`. A tuning run calls `remember`,
which writes a JSON file for each workload into the results' state folder. The report calls `recall`
to estimate the time of each workload's forward pass.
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
_SERVING_OPTIONS = ("tp", "dp", "ep", "fuse_shared", "uses_aiter", "dtype", "scale", "preshuffle")
_REMEDY = "delete the file, which only the report reads"


def remember(results: Path, workloads: Iterable[SourceShapes]) -> None:
    """Stores the workloads. A model is stored as its config, since its shapes depend on the GPU.

    Any other source is stored as its shapes, but only if every shape names its layer and no server
    was given. The file has no place for the ops that a server calls for those shapes.
    """
    for workload in workloads:
        record: dict[str, Any] = {"name": workload.name}
        if workload.model:
            config, options = workload.model
            serving = {name: getattr(options, name) for name in _SERVING_OPTIONS}
            record |= {"config": config.fields, "options": serving, "server": options.server}
        elif not workload.server and all(shape.layer for shape in workload.shapes):
            record["shapes"] = [
                [shape.problem.op, shape.problem.cells(), shape.calls, shape.layer]
                for shape in workload.shapes
            ]
        else:
            continue
        path = state_dir(results) / _FOLDER / f"{content_hash(workload.name)[:16]}.json"
        write_atomically(path, json.dumps(record), durable=False)


def recall(results: Path, device: Device) -> list[SourceShapes]:
    """Returns the stored workloads for a device, in the order of their names."""
    paths = (results / STATE_FOLDER / _FOLDER).glob("*.json")
    workloads = []
    for path in paths:
        try:
            workloads.append(_read(path, device))
        except TuneError as error:
            # Skip a model of unknown type whose layers `transformers` cannot confirm. That happens
            # if this Python lacks the package, or if an old `tune` stored the model unchecked.
            if error.reason.code != UNKNOWN_MODEL:
                raise
    return sorted(workloads, key=lambda workload: workload.name)


def _read(path: Path, device: Device) -> SourceShapes:
    record = read_json_object(path, 2 * MAX_CONFIG_BYTES, _REMEDY)
    try:
        if "shapes" in record:
            shapes = [
                Shape(OPS[op].from_cells(cells, str(path)), int(calls), str(layer))
                for op, cells, calls, layer in record["shapes"]
            ]
            return SourceShapes(str(record["name"]), SourceKind.LIST, shapes)
        # Only the top-level "server" counts. Old versions of `tune` wrote a server in "options",
        # but did not tune the shapes that the server calls, so that value is overwritten.
        server = parse_server(record["server"]) if record.get("server") else None
        serving = record["options"] | {"server": server}
        options = Options(**serving, device=lambda: device)
        config = ModelConfig(record["config"], str(path))
        shapes = model_shapes(config, options, serving["tp"], DEFAULT_TOKENS, note=lambda _: None)
        return SourceShapes(str(record["name"]), SourceKind.CONFIG, shapes, server=server)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise TuneError(f"{path} is damaged ({error}); {_REMEDY}") from None
