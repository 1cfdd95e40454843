from pathlib import Path

import click

from tuner.cli import options


@click.command("fit")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", required=True, type=options.PATH, metavar="DIR")
@click.option("--products", default=0, type=click.IntRange(0, 200), help="Terms of two features.")
@options.as_json
def command(inputs: tuple[Path, ...], output: Path, products: int, as_json: bool) -> None:
    """Fit the ranking's coefficients to measured tables, ours or AITER's.

    Set TUNE_MODEL to DIR to rank with them.
    """
    from tuner.fit.refit import refit
    from tuner.tables.sources import read_sources

    rows = (row for table in read_sources(inputs).tables for row in table.rows)
    fitted = list(refit(rows, output, products))
    if as_json:
        options.print_json([one._asdict() for one in fitted])
    else:
        click.echo("\n".join(f"{one.family}: {one.shapes:,} shapes: {one.file}" for one in fitted))
