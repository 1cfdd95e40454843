"""Defines `tune report`, which writes an HTML page or a Markdown summary of the tables.

The command works out which folders and models are meant. `tuner.report` makes the content.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner import paths, settings
from tuner.cli import options
from tuner.cli.sources import aiter, note, take_source_options, warn_of, with_source_flags
from tuner.devices import Device
from tuner.errors import TuneError
from tuner.shapes.shape import Buckets

ENDINGS = (".html", ".htm", ".md")


@click.command("report")
@click.argument("sources", metavar="[SOURCE]...", nargs=-1)
@click.option(
    "--results",
    type=options.PATH,
    multiple=True,
    metavar="DIR",
    help="A folder of tables; may be repeated. Default: TUNE_RESULTS, else ./results.",
)
@click.option(
    "-o",
    "--output",
    "outputs",
    type=options.PATH,
    multiple=True,
    metavar="FILE",
    help="A .html page or a .md summary; give it twice for both. Default: print the summary.",
)
@click.option(
    "--since",
    type=options.PATH,
    metavar="DIR",
    help="Earlier tables to compare with. Default: show what the last run changed.",
)
@aiter
@options.bf16_only
@options.one_activation
@with_source_flags
@options.offline
@options.as_json
def command(
    sources: tuple[str, ...],
    results: tuple[Path, ...],
    outputs: tuple[Path, ...],
    since: Path | None,
    aiter: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Chart the tables in one self-contained page, or sum them up in Markdown.

    The report opens with each model's saving. SOURCE names the models, as for `tune shapes`.
    It may also be a nightly config, which names the models and the results folder. Without SOURCE
    the models are those that `tune run` and `tune nightly` tuned the folder for.

    \b
    Example:
      tune report nightly.toml --since last-week -o report.html -o summary.md
    """
    from tuner.files import write_atomically
    from tuner.nightly.config import read_config
    from tuner.nightly.run import load_sources
    from tuner.report import savings
    from tuner.report.findings import gather
    from tuner.report.page import render_page
    from tuner.shapes.estimate import Estimate
    from tuner.shapes.sources import load_workloads

    for output in outputs:
        if output.suffix.lower() not in ENDINGS:
            raise TuneError(f"-o is '{output}'; name a file that ends in .html or .md")
    # A source is either the TOML config of `tune nightly`, or a model.
    configs = [read_config(Path(name)) for name in sources if name.lower().endswith(".toml")]
    models = [name for name in sources if not name.lower().endswith(".toml")]
    # `--results` comes first, then the configs' folders. None stands for the default folder.
    config_folders = dict.fromkeys(config.results for config in configs)  # without repeats
    named_folders = results or config_folders or [None]
    folders = [paths.results_dir(named, must_exist=True) for named in named_folders]
    aiter = aiter or next((config.aiter for config in configs if config.aiter), None)
    # A config can set `bf16_only` and `one_activation`. Apply them until the command ends.
    for config in configs:
        click.get_current_context().with_resource(settings.changed(**config.guarantees))
    # These are flags such as `--tp`. A report uses a model's exact sizes, and does not round them.
    source_settings = take_source_options(flags, buckets=Buckets.NONE)

    def estimates_on(folder: Path, device: Device) -> list[Estimate]:
        """Returns the saving of each model with one folder's tables on one GPU."""
        on_device = replace(source_settings, device=lambda: device)
        workloads = load_workloads(models, on_device, note) if models else []
        for config in configs:
            loaded = load_sources(config, device, note)
            workloads += [workload for source, workload in loaded if source.is_for(device)]
        # If the user named sources and none is for this GPU, stop here. Given no workload,
        # `savings.estimates_on` would fall back on the models that the folder was tuned for.
        if sources and not workloads:
            return []
        # `on` drops a trace's times if they come from another GPU.
        workloads = [workload.on(device, note) for workload in workloads]
        return savings.estimates_on(folder, device, aiter, workloads)

    findings = gather(folders, since, estimates_on, warn_of)
    for output in outputs:
        is_markdown = output.suffix.lower() == ".md"
        write_atomically(output, findings.markdown() if is_markdown else render_page(findings))
        note(f"Wrote {output}.")
    if as_json:
        options.print_json(findings.document())
    elif not outputs:
        click.echo(findings.markdown())
