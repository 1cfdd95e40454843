from pathlib import Path

import click

from tuner import paths
from tuner.cli import options
from tuner.errors import TuneError

ENDINGS = (".html", ".htm", ".md")


@click.command("report")
@options.results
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
    "--since", type=options.PATH, metavar="DIR", help="Earlier tables. Default: the last run."
)
@options.as_json
def command(
    results: Path | None, outputs: tuple[Path, ...], since: Path | None, as_json: bool
) -> None:
    """Chart the tables in one self-contained page, or sum them up in Markdown."""
    from tuner.files import write_atomically
    from tuner.report.findings import gather
    from tuner.report.page import render_page

    if wrong := [output for output in outputs if output.suffix.lower() not in ENDINGS]:
        raise TuneError(f"-o is '{wrong[0]}'; name a file that ends in .html or .md")
    findings = gather(paths.results_dir(results, must_exist=True), since)
    for output in outputs:
        is_markdown = output.suffix.lower() == ".md"
        write_atomically(output, findings.markdown() if is_markdown else render_page(findings))
        click.echo(f"Wrote {output}.", err=True)
    if as_json:
        options.print_json(findings.document())
    elif not outputs:
        click.echo(findings.markdown())
