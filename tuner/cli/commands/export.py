from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner import devices, paths
from tuner.cli import options
from tuner.cli.terminal import print_table
from tuner.errors import TuneError

if TYPE_CHECKING:
    from tuner.aiter.export.folder import Export
    from tuner.tabletools.offers import Offers

SHOWN_PLACES = 3


@click.command("export")
@click.option(
    "--to", type=click.Choice(["aiter", "cpp", "tunableop"], case_sensitive=False), required=True
)
@click.option("--aiter", type=options.PATH, metavar="DIR", help="Default: the installed AITER.")
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="Default: ./export.")
@options.results
@click.option("--target", metavar="GPU", help="Only this device's rows.")
@click.option("--predicted", is_flag=True, help="Also rows that were never timed.")
@click.option("--unraced", is_flag=True, help="Also rows that were not timed beside AITER.")
@click.option(
    "--bf16-only", is_flag=True, help="The server asks no quantised layer for an fp16 result."
)
@click.option("--verify", is_flag=True, help="Check and time the export through AITER.")
@options.as_json
def command(
    to: str,
    aiter: Path | None,
    output: Path | None,
    results: Path | None,
    target: str | None,
    predicted: bool,
    unraced: bool,
    bf16_only: bool,
    verify: bool,
    as_json: bool,
) -> None:
    """Write the tables for AITER, as C++, or for torch's TunableOp.

    \b
    Example:
      tune export --to aiter -o export
      source export/apply.sh    # then start the server from this shell
    """
    from tuner.aiter.export.folder import prepare
    from tuner.aiter.export.plan import Permissions
    from tuner.aiter.install import Install, installed
    from tuner.tabletools.offers import read_offers

    for_aiter = {"aiter": aiter, "verify": verify, "unraced": unraced, "bf16-only": bf16_only}
    if to != "aiter" and (given := [flag for flag, value in for_aiter.items() if value]):
        raise TuneError(f"--{given[0]} is for --to aiter; leave it out")
    device = devices.parse_target(target).key if target else None
    offers = read_offers(paths.results_dir(results), device, predicted=predicted)
    if offers.unused_predictions:
        click.echo(
            f"Left out {offers.unused_predictions:,} predictions; see --predicted.", err=True
        )
    folder = output or Path("export")
    if to == "cpp":
        is_done = _to_cpp(offers, folder, as_json)
    elif to == "tunableop":
        is_done = _to_tunableop(offers, folder, as_json)
    elif install := Install.at(aiter) if aiter else installed():
        permissions = Permissions(unraced=unraced or predicted, bf16_only=bf16_only)
        export = prepare(offers.by_shape(), install, folder, permissions)
        is_done = (_verify if verify else _to_aiter)(export, as_json)
    else:
        raise TuneError("AITER is not installed here; name a checkout or install with --aiter")
    raise SystemExit(0 if is_done else 1)


def _to_aiter(export: "Export", as_json: bool) -> bool:
    from tuner.aiter.export.folder import write
    from tuner.aiter.export.plan import Outcome

    files, decisions = write(export), export.decisions
    if as_json:
        variables = {plan.format.variable: len(plan.records) for plan in export.plans}
        rows = [decision.document() for decision in decisions]
        options.print_json({"files": files, "variables": variables, "rows": rows})
    else:
        groups = defaultdict(list)
        for decision in decisions:
            groups[decision.summary].append(decision)
        _print_groups(groups)
        click.echo(export.instructions() if files else "Nothing to export.")
    return any(decision.outcome is not Outcome.HELD for decision in decisions)


def _verify(export: "Export", as_json: bool) -> bool:
    from tuner.aiter.export.verify import verify

    found = verify(export)
    columns = ("shape", "tuned_us", "aiter_before_us", "aiter_now_us", "status", "detail")
    rows = [
        (
            *(str(v.row.problem), v.row.time_us, v.row.number("aiter_us")),
            *(v.time_us and round(v.time_us, 3), v.status.value, v.detail),
        )
        for v in found
    ]
    if as_json:
        options.print_json([dict(zip(columns, row, strict=True)) for row in rows])
    else:
        cells = ([str(cell or "") for cell in row] for row in rows)
        print_table("Through AITER", columns, cells, columns[1:4])
    return all(verified.passed for verified in found)


def _to_cpp(offers: "Offers", folder: Path, as_json: bool) -> bool:
    from tuner.tabletools import cpp

    export = cpp.prepare(offers)
    files = cpp.write(export, folder) if any(not e.objection for e in export.entries) else []
    groups = defaultdict(list)
    for entry in export.entries:
        kind = "with CK sources" if entry.recipes else "named only: no CK kernel runs it all"
        title = f"held back: {entry.objection}" if entry.objection else f"exported, {kind}"
        groups[title].append(entry.row.place)
    if as_json:
        options.print_json({"device": export.device.folder, "files": files, "rows": groups})
    else:
        _print_groups(groups)
        built = (
            f"Wrote {len(export.recipes):,} kernels, tune_lookup.hpp and a Makefile to {folder}."
        )
        click.echo(built if files else "Nothing to export.")
    return bool(files)


def _to_tunableop(offers: "Offers", folder: Path, as_json: bool) -> bool:
    from tuner.tabletools import tunableop

    export = tunableop.prepare(offers)
    files = tunableop.write(export, folder)
    if as_json:
        options.print_json({"device": export.device.folder, "files": files, "rows": export.places})
    else:
        _print_groups(export.places)
        click.echo(tunableop.instructions(export, folder) if files else "Nothing to export.")
    return bool(files)


def _print_groups(groups: Mapping[str, Sequence[object]]) -> None:
    for title, rows in sorted(groups.items()):
        more = ["and more; --json has all"] * (len(rows) > SHOWN_PLACES)
        shown = map(str, rows[:SHOWN_PLACES])
        click.echo("\n    ".join([f"{len(rows):,} {title}", *shown, *more]))
