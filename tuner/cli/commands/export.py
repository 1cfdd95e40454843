"""Defines the command `tune export`, and prints which rows it exported or held back.

The destination is a server, one consumer (a program that reads a table, such as AITER), or C++. A
row is held back if the export leaves it out. `Offers` are the rows that could be exported.

Each `_to_*` and `_report*` function handles one kind of destination, and returns whether the
command succeeded. Heavy modules are imported inside the functions, so that `tune --help` stays
fast.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner import devices, paths, settings
from tuner.cli import options
from tuner.cli.sources import note, take_server_tables, warn_of
from tuner.cli.terminal import print_table, say
from tuner.cli.tuning import default_device
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.shapes.shape import Server
from tuner.values import counted

if TYPE_CHECKING:
    from tuner.consumers.base import Consumer
    from tuner.consumers.export import Exported, Offers
    from tuner.servers.export import ServerExport
    from tuner.tables.store import Tables

# For each outcome, this many rows are printed as examples.
SHOWN_PLACES = 3
_SERVERS = tuple(server.value for server in Server)
# The consumers are spelt out, because importing `CONSUMERS` would slow `--help` down.
_DESTINATIONS = (*_SERVERS, "aiter", "tunableop", "vllm-moe", "sglang-moe", "cpp")


@click.command("export")
@click.option("--to", type=click.Choice(_DESTINATIONS, case_sensitive=False), required=True)
@click.option(
    "--aiter",
    type=options.PATH,
    metavar="DIR",
    callback=options.choose_aiter,
    help="The AITER to export for. Default: the installed one.",
)
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="DIR",
    help="The folder to write. Default: ./export.",
)
@options.results
@click.option("--target", metavar="GPU", help="Export only the rows of this GPU.")
@click.option("--predicted", is_flag=True, help="Also export predictions, which were never timed.")
@click.option("--unraced", is_flag=True, help="Also export rows that were not timed against AITER.")
@options.bf16_only
@options.one_activation
@click.option("--patch", is_flag=True, help="Write a patch and a summary for a pull request.")
@click.option("--verify", is_flag=True, help="Check and time the export through AITER.")
@click.option("--no-build", is_flag=True, help="Leave compiling AITER's modules to build.sh.")
@options.as_json
def command(
    to: str,
    aiter: Path | None,
    output: Path | None,
    results: Path | None,
    target: str | None,
    predicted: bool,
    unraced: bool,
    patch: bool,
    verify: bool,
    no_build: bool,
    as_json: bool,
) -> None:
    """Write the tables for a server, for one of its consumers, or as C++.

    --to vllm and --to sglang write one folder for all the tables that the server reads.

    \b
    Example:
      tune export --to vllm -o export
      source export/apply.sh    # then start the server from this shell
    """
    from tuner.aiter.export.plan import Permissions
    from tuner.all_consumers import CONSUMERS
    from tuner.consumers.export import devices_to_export, offers_of
    from tuner.servers.export import prepare
    from tuner.servers.releases import RELEASES
    from tuner.tables.layout import DISPATCH
    from tuner.tabletools.sources import open_tables

    flags_for_aiter = {
        "--aiter": aiter,
        "--verify": verify,
        "--unraced": unraced,
        "--bf16-only": settings.current().bf16_only,
        "--one-activation": settings.current().one_activation,
    }
    reaches_aiter = to == "aiter" or to in _SERVERS
    if patch and to != "aiter":
        raise TuneError("--patch is for --to aiter; leave it out")
    if patch and (verify or predicted):
        other = "--verify" if verify else "--predicted"
        raise TuneError(f"--patch cannot be combined with {other}; run them one at a time")
    for flag, value in flags_for_aiter.items():
        if value and not reaches_aiter:
            raise TuneError(f"{flag} is for --to aiter, vllm or sglang; leave it out")
    tables = open_tables(paths.results_dir(results), warn_of)
    target_device = devices.parse_target(target) if target else None
    cards = devices_to_export(tables, target_device, lambda: default_device(None))
    if not predicted:
        _mention_predictions(tables, cards)
    folder = output or Path("export")
    permissions = Permissions(unraced=unraced or predicted)
    if to == "cpp":
        device = offers_of(tables, DISPATCH, cards).only_device()
        is_done = _to_cpp(tables, device, predicted, folder, as_json)
    elif not reaches_aiter:
        offers = offers_of(tables, to, cards, predicted=predicted)
        is_done = _to_consumer(CONSUMERS[to](), offers, folder, as_json)
    else:
        release = RELEASES.get(to)  # None for `--to aiter`, which names no server
        if release and (warning := release.version_warning()):
            note(warning)
        take_server_tables(to)  # adds SGLang's own rows to AITER's tables
        export = prepare(release, tables, cards, folder, permissions, predicted=predicted)
        for text in export.aiter.install.notes() if export.aiter else ():
            note(text)
        if patch:
            is_done = _to_patch(export, as_json)
        elif verify:
            is_done = _verify(export, tables, as_json)
        else:
            advice = export.write(note, builds=not no_build)
            report = _report_server if release else _report_aiter
            is_done = report(export, advice, as_json)
    raise SystemExit(0 if is_done else 1)


def _mention_predictions(tables: "Tables", cards: Sequence[Device]) -> None:
    from tuner.tables.layout import PREDICTED

    keys = {card.key for card in cards}
    predictions = [
        table for table in tables.ids if table.name == PREDICTED and table.device in keys
    ]
    count = sum(len(tables.rows(table)) for table in predictions)
    if count:
        click.echo(f"Left out {counted(count, 'prediction')}; see --predicted.", err=True)


def _report_server(export: "ServerExport", advice: str, as_json: bool) -> bool:
    """Prints what became of each consumer's rows, and returns whether any was exported."""
    groups = defaultdict(list)
    for decision in export.aiter.decisions if export.aiter else ():
        groups[f"for AITER, {decision.summary}"].append(decision.row.place)
    for consumer, rows in export.others.items():
        for title, places in _places_by_outcome(rows).items():
            groups[f"for {consumer}, {title}"] = places
    if as_json:
        options.print_json({"files": export.files if advice else [], "rows": groups})
    else:
        _print_groups(groups)
        click.echo(advice if export.has_rows else "Nothing to export.")
    return export.has_rows


def _report_aiter(all_parts: "ServerExport", advice: str, as_json: bool) -> bool:
    """Prints what became of each row, and returns whether AITER now has any of them."""
    from tuner.aiter.export.plan import RowOutcome

    assert all_parts.aiter
    export = all_parts.aiter
    files = all_parts.files if advice else []  # `advice` is empty if nothing was written.
    decisions = export.decisions
    if as_json:
        variables = {plan.format.variable: len(plan.records) for plan in export.plans}
        outcomes = [decision.document() for decision in decisions]
        options.print_json({"files": files, "variables": variables, "rows": outcomes})
    else:
        _print_groups(grouped(decisions, lambda decision: decision.summary))
        rows = sum(len(plan.records) for plan in export.plans)
        written = f"Wrote {counted(rows, 'row')} to {export.folder}.\n{advice}"
        click.echo(written if files else "Nothing to export.")
    return any(decision.outcome is not RowOutcome.HELD for decision in decisions)


def _to_patch(all_parts: "ServerExport", as_json: bool) -> bool:
    from tuner.aiter.export import patch

    assert all_parts.aiter
    export = all_parts.aiter
    proposal = patch.propose(export.plans, export.install)
    files = patch.write(proposal, export.folder)
    if proposal.left_out:
        note(f"The patch leaves out hipBLASLt's solutions ({proposal.left_out:,} of these rows).")
    if as_json:
        options.print_json({"files": files, "rows": [row.document() for row in export.decisions]})
    else:
        _print_groups(grouped(export.decisions, lambda decision: decision.summary))
        click.echo(f"Wrote {' and '.join(map(str, files))}." if files else "Nothing to export.")
    return bool(files)


def _verify(export: "ServerExport", tables: "Tables", as_json: bool) -> bool:
    from tuner.aiter.export.verify import record, verify

    if not export.aiter:
        raise TuneError("--verify checks AITER's rows, and this export has none; leave it out")
    results = verify(export.aiter, export.version())
    record(tables, results)
    columns = ("shape", "tuned_us", "aiter_before_us", "aiter_now_us", "status", "detail")
    rows = [
        (
            str(result.row.problem),
            result.row.time_us,
            _rounded(result.before_us),
            _rounded(result.time_us),
            result.status.value,
            result.detail,
        )
        for result in results
    ]
    if as_json:
        options.print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        cells = ([str(cell or "") for cell in row] for row in rows)
        time_columns = [name for name in columns if name.endswith("_us")]
        print_table("Through AITER", columns, cells, time_columns)
    return all(result.passed for result in results)


def _rounded(time_us: float | None) -> float | None:
    return None if time_us is None else round(time_us, 3)


def _to_cpp(tables: "Tables", device: Device, predicted: bool, folder: Path, as_json: bool) -> bool:
    from tuner.tabletools import cpp

    export = cpp.prepare(tables, device, predicted=predicted)
    files = cpp.write(export, folder) if any(not row.held_back for row in export.rows) else []
    kernels = counted(len(export.recipes), "kernel")
    advice = f"Wrote {kernels}, tune_lookup.hpp and a Makefile to {folder}."
    return _report(export.rows, device, files, advice, as_json)


def _to_consumer(consumer: "Consumer", offers: "Offers", folder: Path, as_json: bool) -> bool:
    from tuner.export.folder import write

    export = consumer.export(offers)
    advice = write(folder, [export.part], note, keeps_others=True)
    files = [folder / name for name in export.part.files]
    return _report(export.rows, offers.devices[0], files, advice, as_json)


def _report(
    rows: Sequence["Exported"], device: Device, files: list[Path], advice: str, as_json: bool
) -> bool:
    """Prints what became of each row, and returns whether anything was exported."""
    groups = _places_by_outcome(rows)
    if as_json:
        options.print_json({"device": device.folder, "files": files, "rows": groups})
    else:
        _print_groups(groups)
        click.echo(advice if files else "Nothing to export.")
    return bool(files)


def _places_by_outcome(rows: Sequence["Exported"]) -> dict[str, list[str]]:
    """Maps each outcome, such as "exported", to the `file:line` of the rows that had it."""
    groups = defaultdict(list)
    for row, held_back, remark in rows:
        exported = f"exported, {remark}" if remark else "exported"
        groups[f"held back: {held_back}" if held_back else exported].append(row.place)
    return groups


def _print_groups(groups: Mapping[str, Sequence[object]]) -> None:
    for title, rows in sorted(groups.items()):
        shown = list(map(str, rows[:SHOWN_PLACES]))
        if len(rows) > SHOWN_PLACES:
            shown.append("and more; --json has all")
        say("\n    ".join([f"{len(rows):,} {title}", *shown]))
