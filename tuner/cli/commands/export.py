"""Defines the command `tune export`, and prints which rows it exported or held back (left out).

The destination is a server, one consumer such as AITER, or C++. Heavy modules are imported inside
the functions, so that `tune --help` stays fast.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner import devices, paths, settings
from tuner.cli import options
from tuner.cli.sources import add_server_rows, note, warn_of
from tuner.cli.terminal import print_table, say
from tuner.cli.tuning import default_device
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.grouping import grouped
from tuner.shapes.shape import Server
from tuner.values import counted

if TYPE_CHECKING:
    from tuner.consumers.base import Consumer
    from tuner.consumers.export import ExportOutcome, Offers
    from tuner.servers.export import ServerExport
    from tuner.tables.store import Tables

EXAMPLES_SHOWN = 3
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

    reaches_aiter = to == "aiter" or to in _SERVERS
    if patch and to != "aiter":
        raise TuneError("--patch is for --to aiter; leave it out")
    if patch and (verify or predicted):
        other = "--verify" if verify else "--predicted"
        raise TuneError(f"--patch cannot be combined with {other}; run them one at a time")
    if not reaches_aiter:
        _refuse_aiter_flags(aiter, verify=verify, unraced=unraced)
    tables = open_tables(paths.results_dir(results), warn_of)
    target_device = devices.parse_target(target) if target else None
    cards = devices_to_export(tables, target_device, local_card=lambda: default_device(None))
    if not predicted:
        _mention_predictions(tables, cards)
    folder = output or Path("export")
    # A prediction was never timed, so exporting it means allowing rows not timed against AITER.
    permissions = Permissions(unraced=unraced or predicted)
    if to == "cpp":
        device = offers_of(tables, DISPATCH, cards).only_device()
        succeeded = _to_cpp(tables, device, predicted, folder, as_json)
    elif not reaches_aiter:
        offers = offers_of(tables, to, cards, predicted=predicted)  # the rows it could be given
        succeeded = _to_consumer(CONSUMERS[to](), offers, folder, as_json)
    else:
        server = RELEASES.get(to)  # None for `--to aiter`
        if server and (warning := server.version_warning()):
            note(warning)
        add_server_rows(to)  # for SGLang, this adds its own rows to AITER's tables
        # `prepare` decides on each row, and writes nothing. The result has a part for AITER, if
        # AITER is used, and a part for each of the server's other consumers.
        export = prepare(server, tables, cards, folder, permissions, predicted=predicted)
        if export.aiter:
            for text in export.aiter.install.notes():
                note(text)
        if patch:
            succeeded = _to_patch(export, as_json)
        elif verify:
            succeeded = _verify(export, tables, as_json)
        else:
            instructions = export.write(note, builds=not no_build)
            report = _report_server if server else _report_aiter
            succeeded = report(export, instructions, as_json)
    raise SystemExit(0 if succeeded else 1)


def _refuse_aiter_flags(aiter: Path | None, *, verify: bool, unraced: bool) -> None:
    """Raises `TuneError` if the user gave a flag that applies only to AITER's rows."""
    flags = {
        "--aiter": aiter,
        "--verify": verify,
        "--unraced": unraced,
        "--bf16-only": settings.current().bf16_only,
        "--one-activation": settings.current().one_activation,
    }
    for flag, value in flags.items():
        if value:
            raise TuneError(f"{flag} is for --to aiter, vllm or sglang; leave it out")


def _mention_predictions(tables: "Tables", cards: Sequence[Device]) -> None:
    """Tells the user how many predicted rows the export leaves out, if any."""
    from tuner.tables.layout import PREDICTED

    keys = {card.key for card in cards}
    predictions = [
        table for table in tables.ids if table.name == PREDICTED and table.device in keys
    ]
    count = sum(len(tables.rows(table)) for table in predictions)
    if count:
        click.echo(f"Left out {counted(count, 'prediction')}; see --predicted.", err=True)


def _report_server(export: "ServerExport", instructions: str, as_json: bool) -> bool:
    """Prints what became of each consumer's rows, and returns whether any was exported.

    `instructions` tell the user how to apply the export. They are empty if nothing was written.
    """
    groups = defaultdict(list)  # the `file:line` of each row, under a title for its outcome
    if export.aiter:
        for decision in export.aiter.decisions:
            groups[f"for AITER, {decision.summary}"].append(decision.row.place)
    for consumer, rows in export.others.items():
        for title, places in _places_by_outcome(rows).items():
            groups[f"for {consumer}, {title}"] = places
    if as_json:
        options.print_json({"files": export.files if instructions else [], "rows": groups})
    else:
        _print_groups(groups)
        click.echo(instructions if export.has_rows else "Nothing to export.")
    return export.has_rows


def _report_aiter(export: "ServerExport", instructions: str, as_json: bool) -> bool:
    """Prints what became of each row for `--to aiter`. Returns False if all were held back."""
    from tuner.aiter.export.plan import RowOutcome

    assert export.aiter
    files = export.files if instructions else []
    # There is a decision for each row, and a plan for each of AITER's tables. A plan's `records`
    # are the rows to write, and AITER finds their file through the plan's environment variable.
    decisions, plans = export.aiter.decisions, export.aiter.plans
    if as_json:
        rows_by_variable = {plan.format.variable: len(plan.records) for plan in plans}
        outcomes = [decision.document() for decision in decisions]
        options.print_json({"files": files, "variables": rows_by_variable, "rows": outcomes})
    else:
        _print_groups(grouped(decisions, lambda decision: decision.summary))
        row_count = sum(len(plan.records) for plan in plans)
        written = f"Wrote {counted(row_count, 'row')} to {export.aiter.folder}.\n{instructions}"
        click.echo(written if files else "Nothing to export.")
    return any(decision.outcome is not RowOutcome.HELD for decision in decisions)


def _to_patch(export: "ServerExport", as_json: bool) -> bool:
    """Writes the rows as a patch to AITER's repository, and returns whether there is a patch."""
    from tuner.aiter.export import patch

    assert export.aiter
    decisions = export.aiter.decisions
    proposal = patch.propose(export.aiter.plans, export.aiter.install)
    files = patch.write(proposal, export.aiter.folder)
    if proposal.left_out:
        note(f"The patch leaves out hipBLASLt's solutions ({proposal.left_out:,} of these rows).")
    if as_json:
        outcomes = [decision.document() for decision in decisions]
        options.print_json({"files": files, "rows": outcomes})
    else:
        _print_groups(grouped(decisions, lambda decision: decision.summary))
        click.echo(f"Wrote {' and '.join(map(str, files))}." if files else "Nothing to export.")
    return bool(files)


def _verify(export: "ServerExport", tables: "Tables", as_json: bool) -> bool:
    """Runs each exported row through AITER, and returns whether all of them passed."""
    from tuner.aiter.export.verify import store_results, verify

    if not export.aiter:
        raise TuneError("--verify checks AITER's rows, and this export has none; leave it out")
    results = verify(export.aiter, export.version())
    store_results(tables, results)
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
        print_table("Through AITER", columns, cells, numeric=time_columns)
    return all(result.passed for result in results)


def _rounded(time_us: float | None) -> float | None:
    return None if time_us is None else round(time_us, 3)


def _to_cpp(tables: "Tables", device: Device, predicted: bool, folder: Path, as_json: bool) -> bool:
    """Writes dispatch's kernels and their lookup as C++, and returns whether there were any."""
    from tuner.tabletools import cpp

    export = cpp.prepare(tables, device, predicted=predicted)
    files = cpp.write(export, folder) if any(not row.held_back for row in export.rows) else []
    kernels = counted(len(export.recipes), "kernel")
    instructions = f"Wrote {kernels}, tune_lookup.hpp and a Makefile to {folder}."
    return _report(export.rows, device, files, instructions, as_json)


def _to_consumer(consumer: "Consumer", offers: "Offers", folder: Path, as_json: bool) -> bool:
    """Writes one consumer's part of the export folder, and returns whether it has any file."""
    from tuner.export.folder import write

    export = consumer.export(offers)
    instructions = write(folder, [export.part], note, keeps_others=True)
    files = [folder / name for name in export.part.files]
    return _report(export.rows, offers.devices[0], files, instructions, as_json)


def _report(
    rows: Sequence["ExportOutcome"],
    device: Device,
    files: list[Path],
    instructions: str,
    as_json: bool,
) -> bool:
    """Prints what became of each row, and returns whether anything was exported."""
    groups = _places_by_outcome(rows)
    if as_json:
        options.print_json({"device": device.folder, "files": files, "rows": groups})
    else:
        _print_groups(groups)
        click.echo(instructions if files else "Nothing to export.")
    return bool(files)


def _places_by_outcome(rows: Sequence["ExportOutcome"]) -> dict[str, list[str]]:
    """Maps each outcome, such as "exported", to the `file:line` of the rows that had it."""
    groups = defaultdict(list)
    for row, why_held_back, remark in rows:
        if why_held_back:
            outcome = f"held back: {why_held_back}"
        else:
            outcome = f"exported, {remark}" if remark else "exported"
        groups[outcome].append(row.place)
    return groups


def _print_groups(groups: Mapping[str, Sequence[object]]) -> None:
    """Prints each group's title with its count of rows, and its first rows as examples."""
    for title, rows in sorted(groups.items()):
        shown = list(map(str, rows[:EXAMPLES_SHOWN]))
        if len(rows) > EXAMPLES_SHOWN:
            shown.append("and more; --json has all")
        say("\n    ".join([f"{len(rows):,} {title}", *shown]))
