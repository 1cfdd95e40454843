from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tuner.cli import options, tuning
from tuner.cli.terminal import print_section
from tuner.devices import Device

# GitHub cuts a pull request's text at 65,536 characters.
SUMMARY_ROWS = 40


@click.command("nightly")
@click.argument("config_file", metavar="CONFIG.toml", type=options.PATH)
@click.option("--all", "retime_all", is_flag=True, help="Then time the current rows again too.")
@click.option("--summary", type=options.PATH, metavar="FILE", help="Also write it as Markdown.")
@options.target
@tuning.for_aiter
@tuning.aiter
@options.results
@tuning.budget
@tuning.jobs
@tuning.ray
@options.offline
@options.as_json
def command(
    config_file: Path,
    retime_all: bool,
    summary: Path | None,
    target: Device | None,
    jobs: int | None,
    ray: str | None,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Tune what a config's models lack, then re-time rows that are out of date.

    Flags override the config. Exits 1 if a shape failed or a row got slower.
    """
    from tuner.files import require_writable, write_atomically
    from tuner.nightly.config import read_config
    from tuner.nightly.run import run_night
    from tuner.report import savings
    from tuner.tabletools import sections

    overrides["targets"] = (target,) if target else None
    overrides["for_aiter"] = bool(overrides["for_aiter"])
    config = replace(read_config(config_file), **{k: v for k, v in overrides.items() if v})
    if summary:
        require_writable(summary.parent)
    with tuning.working(jobs, ray) as (executor, progress):
        summaries = run_night(config, executor, progress, retime_all=retime_all)
    night = [s.section() for s in summaries]
    if as_json:
        options.print_json([section.document() for section in night])
    for section in () if as_json else night:
        print_section(section)
    if summary:
        opening = savings.opening(config.results, [s.device for s in summaries])
        write_atomically(summary, sections.markdown([*opening, *night], SUMMARY_ROWS))
    raise SystemExit(int(any(s.needs_attention for s in summaries)))
