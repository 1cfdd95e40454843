"""Lays out `--help`: lists the commands, and a tuning command's flags, under titled groups."""

from collections.abc import Mapping, Sequence

import click

COMMAND_GROUPS = {
    "Tune": ("run", "gemm", "moe", "attention", "norm", "nightly"),
    "Look at kernels and results": ("show", "report", "estimate", "coverage", "lookup"),
    "Get shapes": ("shapes", "record"),
    "Work with tables": ("export", "merge", "diff", "check"),
    "Set up": ("setup", "doctor", "cache", "fit"),
}
_FLAG_GROUPS = {
    "What to search": (
        "--MPerBlock",
        "--NPerBlock",
        "--KPerBlock",
        "--MXdlPerWave",
        "--NXdlPerWave",
        "--splitK",
        "--kernel",
        "--space",
        "--backend",
        "--deterministic",
    ),
    "What to tune for": ("--target", "--for", "--aiter", "--bf16-only", "--one-activation"),
    "How to run": ("--mode", "--budget", "--jobs", "--ray", "--offline"),
    "Output": ("--top", "--trials", "--list", "--no-save", "--results", "--json", "--help"),
}
"""The groups of a tuning command's flags. All its other flags describe the shapes."""


def write_commands(group: click.Group, ctx: click.Context, formatter: click.HelpFormatter) -> None:
    """Writes the list of commands. One that `COMMAND_GROUPS` omits goes under a last title."""
    names = group.list_commands(ctx)
    width = max(map(len, names))
    rows = {}
    for name in names:
        command = group.get_command(ctx, name)
        if command and not command.hidden:
            rows[name] = name.ljust(width), command.get_short_help_str(limit=200)
    _write_groups(formatter, rows, COMMAND_GROUPS)
    # That call removed the rows that it wrote, so `rows` has only the commands without a group.
    _write_groups(formatter, rows, {"Other commands": list(rows)})


class TuningCommand(click.Command):
    """A command whose help lists the flags for the shapes first, and then the other groups."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                flag = "--help" if "--help" in option.opts else option.opts[0]
                records[flag] = record
        grouped_flags = {flag for flags in _FLAG_GROUPS.values() for flag in flags}
        shape_flags = [flag for flag in records if flag not in grouped_flags]
        _write_groups(formatter, records, {"Shapes": shape_flags, **_FLAG_GROUPS})


def _write_groups(
    formatter: click.HelpFormatter,
    rows: dict[str, tuple[str, str]],
    groups: Mapping[str, Sequence[str]],
) -> None:
    """Writes each group's rows under its title, and removes them from `rows`."""
    for title, names in groups.items():
        group_rows = [rows.pop(name) for name in names if name in rows]
        if group_rows:
            with formatter.section(title):
                formatter.write_dl(group_rows, col_max=22)
