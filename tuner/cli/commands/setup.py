import click

from tuner.cli import options


@click.command("setup")
@options.offline
@options.as_json
def command(as_json: bool) -> None:
    """Fetch the compiler and CK now, unless you have your own."""
    from tuner.doctor import describe_toolchain

    found = describe_toolchain()
    if as_json:
        options.print_json(found)
    else:
        click.echo("\n".join(f"{name}: {value}" for name, value in found.items()))
