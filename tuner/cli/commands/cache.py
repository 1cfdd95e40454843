"""Defines `tune cache`, and its subcommands `fill`, `pack`, `unpack` and `prune`.

The cache is a folder of compiled kernels. Each entry records one compile with one toolchain, and
has either the kernel or the compiler's error. An entry that fails verification is called damaged.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tuner.cli import options, tuning
from tuner.cli.sources import note, take_source_options, with_sources
from tuner.cli.terminal import print_table
from tuner.devices import MIB, Device
from tuner.values import counted

DAY_S = 86400

archive_file = click.argument("file", type=options.PATH)


@click.group("cache", invoke_without_command=True)
@options.as_json
@click.pass_context
def command(context: click.Context, as_json: bool) -> None:
    """Show, fill, pack and prune the cache of compiled kernels (TUNE_CACHE).

    \b
    Example:
      tune cache --json
    """
    if context.invoked_subcommand:
        return
    from tuner.build.cache import KernelCache
    from tuner.build.cleaning import survey

    cache = KernelCache()
    contents = survey(cache)
    usage_by_toolchain, damaged = contents.usage(), len(contents.damaged)
    intact = counted(len(contents.whole), "entry", "entries")
    title = f"{cache.root}: {intact}, {damaged:,} damaged."
    if as_json or not usage_by_toolchain:
        toolchains = [asdict(used) for used in usage_by_toolchain]
        _print_result(as_json, title, folder=cache.root, damaged=damaged, toolchains=toolchains)
        return
    columns = ("toolchain", "kernels", "failed compiles", "MiB")
    rows = []
    for used in usage_by_toolchain:
        size_mib = f"{used.size_bytes / MIB:,.1f}"
        rows.append((used.toolchain, f"{used.kernels:,}", f"{used.failures:,}", size_mib))
    print_table(title, columns, rows, numeric=columns[1:])


@command.command()
@with_sources
@click.option(
    "--top",
    type=click.IntRange(1),
    default=16,
    metavar="N",
    show_default=True,
    help="How many best-ranked candidates to compile, for each shape and kernel family.",
)
@options.target
@tuning.backend
@tuning.for_consumer
@tuning.aiter
@tuning.jobs
@tuning.ray
@options.offline
@options.as_json
def fill(
    sources: tuple[str, ...],
    top: int,
    target: Device | None,
    backend: tuple[str, ...] | None,
    consumer: str | None,
    jobs: int | None,
    ray: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Compile each shape's N best-ranked candidates. It needs no GPU.

    SOURCE is as for `tune shapes`.

    \b
    Example:
      tune cache fill deepseek-v3 --tp 8 --target mi300x
    """
    from tuner import paths
    from tuner.all_consumers import consumers_for
    from tuner.build.recipe import Build
    from tuner.search import building
    from tuner.search.request import Request
    from tuner.shapes.sources import load_shapes

    shapes = load_shapes(sources, take_source_options(arguments), note)
    problems = [shape.problem for shape in shapes]
    consumers = consumers_for(consumer, backend)
    request = Request(problems, paths.results_dir(), backends=backend, consumers=consumers)
    device = tuning.default_device(target, ray)
    with tuning.working(jobs, ray) as (executor, progress):
        recipes = building.leading_recipes(request, device, top, progress)
        built = building.build(recipes, executor, progress)
    kernels = sum(isinstance(result, Build) for result in built)
    failures = len(built) - kernels
    sentence = f"Kernels in the cache: {kernels:,}. Kernels that do not compile: {failures:,}."
    _print_result(as_json, sentence, kernels=kernels, failures=failures)


@command.command()
@archive_file
@click.option(
    "--results",
    type=options.PATH,
    metavar="DIR",
    help="Pack only the kernels that these tables name.",
)
@tuning.jobs
@options.offline
@options.as_json
def pack(file: Path, results: Path | None, jobs: int | None, as_json: bool) -> None:
    """Write the cache to a zip file.

    With --results, kernels that the cache lacks are compiled first.

    \b
    Example:
      tune cache pack kernels.zip --results results
    """
    from tuner.build import archive
    from tuner.build.cache import KernelCache
    from tuner.build.cleaning import survey
    from tuner.files import require_writable
    from tuner.search import building

    require_writable(file.parent)
    cache = KernelCache()
    if results:
        with tuning.working(jobs) as (executor, progress):
            needed = building.builds_for_tables(results)
            entries, rows_without_build = building.gather(needed, executor, progress)
    else:
        entries, rows_without_build = survey(cache).whole, []
    archive.pack(cache, entries, file)
    for row in rows_without_build:
        note(
            f"error: {row.place}: no build of {row['kernelName']} with {row['toolchain']}; "
            "pack where it was tuned, or tune it again"
        )
    size_bytes = file.stat().st_size
    sentence = f"Wrote {file}, {size_bytes / MIB:,.1f} MiB. Entries: {len(entries):,}."
    places = [row.place for row in rows_without_build]
    _print_result(as_json, sentence, entries=len(entries), size_bytes=size_bytes, lacking=places)
    raise SystemExit(1 if rows_without_build else 0)


@command.command()
@archive_file
@options.as_json
def unpack(file: Path, as_json: bool) -> None:
    """Add a packed cache to this one. The file holds machine code: unpack only what you trust.

    \b
    Example:
      TUNE_CACHE=/opt/kernels tune cache unpack kernels.zip
    """
    from tuner.build import archive
    from tuner.build.cache import KernelCache

    counts = asdict(archive.unpack(KernelCache(), file))
    sentence = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()) + "."
    _print_result(as_json, sentence, **counts)
    raise SystemExit(1 if counts["damaged"] else 0)


@command.command()
@click.option(
    "--days",
    type=click.IntRange(0),
    metavar="N",
    help="Also remove the entries that have not been used for N days, except the kernels that the "
    "tables in TUNE_RESULTS or ./results name.",
)
@click.option(
    "--keep",
    type=options.PATH,
    metavar="DIR",
    help="With --days, also keep the kernels that the tables in DIR name.",
)
@options.as_json
def prune(days: int | None, keep: Path | None, as_json: bool) -> None:
    """Remove damaged entries and leftover files.

    \b
    Example:
      tune cache prune --days 30
    """
    from tuner import paths
    from tuner.build import cleaning
    from tuner.build.cache import KernelCache
    from tuner.search.building import builds_for_tables
    from tuner.tables.layout import devices_in

    cache, default_results = KernelCache(), paths.results_dir()
    # The kernels that these folders' tables name stay, however old they are.
    table_folders = [keep] if keep else []
    if days is not None and devices_in(default_results):
        table_folders.append(default_results)
    spared = set()
    for folder in table_folders:
        for digest, toolchain in builds_for_tables(folder):
            spared.add(cache.entry_path(digest, toolchain))
    unused_s = None if days is None else days * DAY_S
    pruned = cleaning.prune(cache, unused_s, spared)
    removed = counted(pruned.entries, "entry", "entries")
    sentence = f"Removed {removed}, which freed {pruned.freed_bytes / MIB:,.1f} MiB."
    _print_result(as_json, sentence, **asdict(pruned))


def _print_result(as_json: bool, sentence: str, **document: object) -> None:
    """Prints `document` with `--json`, and otherwise `sentence`."""
    if as_json:
        options.print_json(document)
    else:
        click.echo(sentence)
