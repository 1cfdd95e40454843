"""Runs the last step of `tune nightly`, which exports the tables for a server.

Before the new export replaces the old one, it is *verified*: each of its AITER rows is checked and
timed again through AITER's own op. A row that is wrong or slower there is *held back*, which means
that it is left out of the export.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tuner import paths
from tuner.aiter import install as aiter_install
from tuner.aiter.export import verify
from tuner.aiter.export.plan import Decision, Permissions, RowOutcome
from tuner.aiter.export.verify import Verified, VerifyStatus
from tuner.consumers.export import devices_to_export
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.executors.local import has_gpu
from tuner.export.scripts import APPLY
from tuner.files import require_writable
from tuner.grouping import grouped
from tuner.nightly.config import Config
from tuner.servers.export import ServerExport, prepare
from tuner.servers.releases import RELEASES
from tuner.shapes.shape import Note
from tuner.tables.row import Identity, Row
from tuner.tables.store import Tables, noting
from tuner.tabletools.sections import Record, Section


@dataclass(frozen=True)
class Delivery:
    """Holds the outcome of a nightly run's export."""

    folder: Path
    decisions: Sequence[Decision] = ()
    """What became of each row: it was exported, or held back for some cause."""
    verified: Sequence[Verified] = ()
    """The result of verifying each AITER row."""
    is_changed: bool = False
    """Whether the new export differs from the one that was in the folder."""
    fault: str = ""
    """The error that stopped the export. The old export is then still in the folder."""
    refuted: Mapping[Identity, Verified] = field(default_factory=dict)
    """The rows that were wrong or slower through AITER, and are held back."""

    @property
    def needs_attention(self) -> bool:
        is_unproved = any(each.status is VerifyStatus.NOT_RUN for each in self.verified)
        return bool(self.fault or self.refuted or is_unproved)

    def section(self) -> Section:
        """Returns the export's section of the night's summary.

        It lists each row that did not pass verification. For each other cause of holding rows back,
        it lists one row as an example.
        """
        held = [decision for decision in self.decisions if decision.outcome is RowOutcome.HELD]
        counts = Counter(
            exported=sum(decision.is_exported for decision in self.decisions),
            verified=sum(each.passed for each in self.verified),
            held_back=len(held),
        )
        lines = [
            _summary_line(result.row, result.status.value, result.detail, result.time_us)
            for result in self.verified
            if not result.passed
        ]
        # The refuted rows are already in `lines`.
        other_held = [decision for decision in held if decision.row.identity not in self.refuted]
        for cause, decisions in grouped(other_held, lambda decision: decision.summary).items():
            example, *others = decisions
            lines.append(_summary_line(example.row, cause, _and_more(others)))
        listed = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())
        if self.fault:
            sentence = f"not updated: {self.fault}"
        elif self.is_changed:
            sentence = f"{listed}. Restart the server after `source {self.folder / APPLY}`."
        else:
            sentence = f"unchanged; {listed}."
        summary: Record = {**counts, "changed": self.is_changed, "fault": self.fault}
        return Section(f"Export to {self.folder}", summary, sentence, lines)


def require_exportable(config: Config, *, on_cluster: bool) -> None:
    """Raises `TuneError` for what would otherwise fail only at the end of the night."""
    assert config.export
    is_for_server = config.consumer in RELEASES
    if not is_for_server:  # the export then holds only AITER's rows
        if not aiter_install.installed():
            raise TuneError('export needs AITER; install it, or add aiter = "DIR" to the config')
        if config.backends and "aiter" not in config.backends:
            raise TuneError(
                "only rows that beat AITER are exported, so AITER's kernels must be timed too; "
                'add "aiter" to backends'
            )
    if config.verify and on_cluster and not has_gpu():
        raise TuneError(
            "verifying the export needs a GPU in this machine; run the night on a node that has "
            "one, or add verify = false to the config"
        )
    require_writable(config.export)
    # An export of no rows raises the remaining errors, as for a folder within AITER's install.
    no_tables = Tables(Path(), loose={})
    _prepare(config, no_tables, devices=[])


def deliver(
    config: Config, card: Device, note: Note, *, verifies_unchanged: bool = False
) -> Delivery:
    """Verifies and writes the export.

    An error is returned in `Delivery.fault` and not raised, because the night's tuning is still
    valid.

    Args:
        config: The nightly config, whose `export` is the folder to write.
        card: The GPU to export for if a table has rows of two, such as MI300X and MI325X.
        note: Is called with each message for the user.
        verifies_unchanged: Whether to verify even an export that equals the one in the folder.
    """
    assert config.export
    try:
        results = paths.results_dir(config.results)
        tables = Tables(results, noting(note))
        devices = devices_to_export(tables, None, lambda: card)
        export = _prepare(config, tables, devices)
        aiter, verified = export.aiter, []
        needs_verifying = verifies_unchanged or not export.version().is_published
        if config.verify and needs_verifying and aiter and aiter.exported_rows:
            note("Verifying the export through AITER, which first compiles what it changes.")
            verified = verify.verify_unpublished(aiter, export.version(), note)
        verify.store_results(tables, verified)
        failures = (VerifyStatus.FAILED, VerifyStatus.SLOWER)
        refuted = {each.row.identity: each for each in verified if each.status in failures}
        if refuted:  # The tables now mark these rows, so a new export leaves them out.
            export = _prepare(config, Tables(results), devices)
        is_unchanged = export.version().is_published
        # Unchanged rows are written too, because an upgrade of AITER can call for new modules.
        instructions = export.write(note)
    except TuneError as error:
        return Delivery(config.export, fault=str(error))
    was_written = bool(instructions)  # `write` returns "" if it wrote nothing
    is_changed = was_written and not is_unchanged
    if is_changed:
        note(instructions)
    return Delivery(config.export, _decisions(export), verified, is_changed, refuted=refuted)


def _prepare(config: Config, tables: Tables, devices: Sequence[Device]) -> ServerExport:
    assert config.export
    release = RELEASES.get(config.consumer or "")
    return prepare(release, tables, devices, config.export, Permissions())


def _decisions(export: ServerExport) -> list[Decision]:
    """Returns a `Decision` for each row of AITER and of the other consumers, such as TunableOp."""
    decisions = export.aiter.decisions if export.aiter else []
    for results in export.others.values():
        for result in results:
            if result.held_back:
                decisions.append(Decision(result.row, RowOutcome.HELD, str(result.held_back)))
            else:  # the summary only counts exported rows, so any exported outcome will do
                decisions.append(Decision(result.row, RowOutcome.FASTER))
    return decisions


def _and_more(others: Sequence[Decision]) -> str:
    return f"and {len(others):,} more; `tune export --json` lists them" if others else ""


def _summary_line(
    row: Row, verdict: str, detail: str = "", verified_us: float | None = None
) -> Record:
    return {
        "verdict": verdict,
        "shape": str(row.problem),
        "tuned_us": row.time_us,
        "aiter_us": row.baseline_us,
        "verified_us": verified_us,
        "detail": detail,
    }
