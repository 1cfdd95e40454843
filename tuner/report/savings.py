"""Estimates how much time the tables save each model, for reports and the summaries of runs.

A workload is the shapes of one model or log. Its `Estimate` adds up the kernels' times in a forward
pass at each token count, both as they run without the tables ("today") and with the tables. The
results are `Section`s: titled tables, each with a sentence that explains its columns.
"""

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
    results: Path, device: Device, aiter: Path | None, workloads: Iterable[SourceShapes] = ()
) -> list[Estimate]:
    """Returns an estimate of each workload with the tables in `results`.

    Without `workloads`, it takes the models that the folder was tuned for. An estimate covers only
    the token counts that have a tuned row, and a workload without any such row is left out. On an
    AMD GPU, rows are looked up as AITER would, if it is installed or `aiter` names its folder.
    """
    lookup = open_lookup(results, device, aiter, prefers_aiter=True, on_fault=lambda _: None)
    estimates = []
    for workload in workloads or tuned_models.recall(results, device):
        if not workload.runs_on(device):
            continue
        tuned_part = estimate(workload, lookup).where_tuned()
        if len(tuned_part.layers):
            estimates.append(tuned_part)
    return estimates


def summary_sections(results: Path | None, devices: Iterable[Device]) -> list[Section]:
    """Returns the section that opens a run's summary: the savings of the models in `results`.

    The list is empty if no model has tuned rows there.
    """
    folder = paths.results_dir(results)
    if not folder.is_dir():
        return []
    estimates = []
    for device in devices:
        estimates += estimates_on(folder, device, aiter=None)
    return [savings(estimates)] if estimates else []


def savings(estimates: Sequence[Estimate]) -> Section:
    """Returns the section with each model's saving in decoding and in prefill."""
    sentence = (
        "The share of a forward pass's time in GEMM and MoE kernels that the tables save: the mean "
        f"over the tuned token counts up to {MAX_SEQUENCES:,} for decoding, and over the larger "
        "counts for prefill. It is added up from each kernel's time; no server was timed."
    )
    lines = [_saving_record(result) for result in estimates]
    return Section("Saving for each model", summary={}, sentence=sentence, records=lines)


def worst_shapes(estimates: Sequence[Estimate]) -> Section:
    """Returns the section that lists the models' shapes, with the most room for gain first.

    A shape's room is the share of its forward pass that would be saved if it ran at the roofline.
    """
    layers = pd.concat(
        result.layers.assign(model=result.workload.name, GPU=result.device.card)
        for result in estimates
    )
    # The `_ms` columns add up all of a shape's calls in a pass. The `_us` columns are for one call.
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
        "Worst first. Times are of one call. The column roofline is the share of the roofline "
        "that a shape reaches. The column room is the share of the forward pass that reaching the "
        "roofline would save."
    )
    return Section(
        "Shapes",
        summary={},
        sentence=sentence,
        records=records(worst[columns]),
        words={"share": ""},  # drops this word from the headings
    )


def _saving_record(result: Estimate) -> Record:
    """Returns one model's line in the section of savings.

    `against` says whose kernels our rows replace, such as AITER's. `measured_share` is the share of
    the tuned time that was measured, and not scaled from another size or predicted.
    """
    return {
        "model": result.workload.name,
        "GPU": result.device.card,
        "against": result.against or "no row of ours serves it",
        "decoding_saving": result.mean_saving(is_decode=True),
        "prefill_saving": result.mean_saving(is_decode=False),
        "measured_share": float(result.passes.measured_share.mean()),
    }
