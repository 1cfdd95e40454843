"""Defines `tune fit`, which refits the cost model that ranks kernels before any is timed.

A table gives only each shape's winner. `--space` lists the kernels that those winners beat, and
`--choices` adds untimed shapes, for which we know only the kernel that a library picks.
"""

from pathlib import Path

import click

from tuner.cli import options
from tuner.errors import TuneError
from tuner.values import counted


@click.command("fit")
@click.argument("inputs", nargs=-1, required=True, type=options.PATH)
@click.option("-o", "--output", required=True, type=options.PATH, metavar="DIR")
@click.option(
    "--space",
    type=options.PATH,
    help="A CSV whose kernelName column lists the kernels that the winners beat.",
)
@click.option(
    "--choices",
    type=options.PATH,
    help="A CSV of M, N, K and the CK kernelName that a library picks, without times.",
)
@click.option(
    "--target",
    default="mi300x",
    metavar="GPU",
    help="The GPU that --choices is for. Default: mi300x.",
)
@options.as_json
def command(
    inputs: tuple[Path, ...],
    output: Path,
    space: Path | None,
    choices: Path | None,
    target: str,
    as_json: bool,
) -> None:
    """Fit the ranking's coefficients to measured tables, tune's or AITER's.

    To rank with the new coefficients, set TUNE_MODEL to DIR.

    \b
    Example:
      tune fit results/ ~/aiter/aiter/configs -o my-model
    """
    from tuner.devices import parse_target
    from tuner.fit.data import measured_shapes, read_choices
    from tuner.fit.refit import refit
    from tuner.kernels.space import read_space
    from tuner.tabletools.sources import read_sources

    beaten_kernels = read_space(space).kernels if space else ()
    if beaten_kernels is None:  # the file gives ranges of parameters, and no kernel names
        raise TuneError(f"--space {space} gives axes; name a CSV with a kernelName column")
    library_picks = read_choices(choices, parse_target(target)) if choices else []
    measured = measured_shapes(read_sources(inputs).rows())
    models = list(refit(measured + library_picks, output, beaten_kernels))
    if as_json:
        options.print_json([model._asdict() for model in models])
    else:
        for model in models:
            click.echo(f"{model.family}: {counted(model.shapes, 'shape')}: {model.file}")
