"""Implements `tune fit`."""

from pathlib import Path

import click

from tuner.cli import options
from tuner.errors import TuneError


@click.command("fit")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", required=True, type=options.PATH, metavar="DIR")
@click.option(
    "--space", type=options.PATH, help="A CSV whose kernelName column lists what the winners beat."
)
@click.option(
    "--choices",
    type=options.PATH,
    help="A CSV of M, N, K and the CK kernelName that a library picks, without times.",
)
@click.option("--target", default="mi300x", metavar="GPU", help="Of --choices. Default: mi300x.")
@options.as_json
def command(
    inputs: tuple[Path, ...],
    output: Path,
    space: Path | None,
    choices: Path | None,
    target: str,
    as_json: bool,
) -> None:
    """Fit the ranking's coefficients to measured tables, ours or AITER's.

    Set TUNE_MODEL to DIR to rank with them.

    \b
    Example:
      tune fit results/ ~/aiter/aiter/configs -o my-model
    """
    from tuner.devices import parse_target
    from tuner.fit.data import measured_shapes, read_choices
    from tuner.fit.refit import refit
    from tuner.kernels.space import read_space
    from tuner.tabletools.sources import read_sources

    listed = read_space(space).kernels if space else ()
    if listed is None:
        raise TuneError(f"--space {space} gives axes; name a CSV with a kernelName column")
    chosen = read_choices(choices, parse_target(target)) if choices else []
    fitted = list(refit(measured_shapes(read_sources(inputs).rows()) + chosen, output, listed))
    if as_json:
        options.print_json([one._asdict() for one in fitted])
    else:
        click.echo("\n".join(f"{one.family}: {one.shapes:,} shapes: {one.file}" for one in fitted))
