"""Estimates how much time the tables save for each model that was tuned."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from tuner import paths
from tuner.devices import Device
from tuner.shapes import tuned_models
from tuner.shapes.estimate import Estimate, estimate
from tuner.shapes.lookups import open_lookup
from tuner.shapes.shape import MAX_SEQUENCES
from tuner.shapes.sources import SourceShapes
from tuner.tabletools.sections import Record, Section, records


def estimates_on(
    results: Path, device: Device, aiter: Path | None, named: Iterable[SourceShapes] = ()
) -> list[Estimate]:
    """Returns estimates of the named workloads, else of those that the folder was tuned for.

    An estimate covers only the token counts that a row serves. A workload that no row serves is
    left out.
    """
    lookup = open_lookup(results, device, aiter, prefers_aiter=True, on_fault=lambda _: None)
    workloads = (w for w in named or tuned_models.recall(results, device) if w.runs_on(device))
    found = (estimate(workload, lookup).where_tuned() for workload in workloads)
    return [each for each in found if len(each.layers)]


def opening(results: Path | None, devices: Iterable[Device]) -> list[Section]:
    """Returns the savings of a folder's models, if it has any, for the top of a summary."""
    folder = paths.results_dir(results)
    known = devices if folder.is_dir() else ()
    estimates = [found for device in known for found in estimates_on(folder, device, None)]
    return [savings(estimates)] if estimates else []


def savings(estimates: Sequence[Estimate]) -> Section:
    """Returns the section with each model's saving in decoding and in prefill."""
    sentence = (
        "The share of a forward pass's time in GEMM and MoE kernels that the tables save: the mean "
        f"over the tuned token counts up to {MAX_SEQUENCES:,} for decoding, and above for prefill. "
        "It is added up from each kernel's time; no server was timed."
    )
    return Section("Saving for each model", {}, sentence, list(map(_saving, estimates)))


def worst_shapes(estimates: Sequence[Estimate]) -> Section:
    """Returns the section that lists the models' shapes, the largest room for gain first."""
    layers = pd.concat(
        found.layers.assign(model=found.workload.name, GPU=found.device.card) for found in estimates
    )
    layers = layers.assign(
        today_us=1000 * layers.today_ms / layers.calls,
        tuned_us=1000 * layers.tuned_ms / layers.calls,
        saving=1 - layers.tuned_ms / layers.today_ms,
        roofline_share=layers.roofline_ms / layers.tuned_ms,
    )
    columns = ["model", "GPU", "layer", "tokens", "sizes", "dtype", "calls"]
    columns += ["today_us", "tuned_us", "saving", "roofline_share", "room_share", "basis", "kernel"]
    worst = layers.sort_values("room_share", ascending=False, kind="stable")
    sentence = (
        "Worst first. Times are of one call. Roofline is the share of it that a shape reaches, and "
        "room the share of the forward pass that reaching it would save."
    )
    return Section("Shapes", {}, sentence, records(worst[columns]), {"share": ""})


def _saving(found: Estimate) -> Record:
    return {
        "model": found.workload.name,
        "GPU": found.device.card,
        "against": found.against or "no row of ours serves it",
        "decoding_saving": found.mean_saving(is_decode=True),
        "prefill_saving": found.mean_saving(is_decode=False),
        "measured_share": float(found.passes.measured_share.mean()),
    }
