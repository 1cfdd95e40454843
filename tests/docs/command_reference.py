"""Makes `docs/reference/commands.md` from the command line's help texts.

Run `scripts/command-reference` after you change a command or a flag.
"""

import inspect
import re
import textwrap

import click

from tests.docs.pages import ROOT
from tuner import cli

PAGE = ROOT / "docs/reference/commands.md"
INTRODUCTION = """\
# Commands

`scripts/command-reference` generates this page from the text that `--help` prints. A flag that
means the same in several commands is described once, under [shared flags](#shared-flags).
"""


def contexts(command, name, parent=None):
    """Yields a click context for the command, and one for each command below it."""
    context = click.Context(command, info_name=name, parent=parent)
    yield context
    if isinstance(command, click.Group):
        for child in command.list_commands(context):
            subcommand = command.get_command(context, child)
            if not subcommand.hidden:
                yield from contexts(subcommand, child, context)


def flags(context):
    """Returns the spelling and the help text of each of the command's flags."""
    options = [option for option in context.command.params if isinstance(option, click.Option)]
    return [option.get_help_record(context) for option in options if not option.hidden]


def description(command):
    """Returns the help text, with the paragraphs that click does not wrap as code blocks."""
    paragraphs = []
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):
            verbatim = paragraph.removeprefix("\b\n").removeprefix("Example:\n")
            paragraph = f"```text\n{textwrap.dedent(verbatim)}\n```"
        else:
            paragraph = escaped(paragraph)
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def escaped(text):
    """Keeps Markdown from taking `<gfx>` for HTML or `*` for emphasis, outside backticks."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda match: match[1] or "\\" + match[2], text)


def table(records):
    lines = ["| Flag | Meaning |", "|---|---|"]
    for spelling, meaning in records:
        cells = (f"`{spelling}`", escaped(" ".join(meaning.split())))
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def render():
    commands = list(contexts(cli.tune, "tune"))
    records = [record for context in commands for record in flags(context)]
    shared = [record for record in dict.fromkeys(records) if records.count(record) > 2]
    parts = [INTRODUCTION.rstrip()]
    for context in commands:
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        parts += [f"## {context.command_path}", f"`{usage}`", description(context.command)]
        if own := [record for record in flags(context) if record not in shared]:
            parts.append(table(own))
        if names := [re.match(r"[\w-]+", r[0])[0] for r in flags(context) if r in shared]:
            parts.append("Shared flags: " + ", ".join(f"`{name}`" for name in names) + ".")
    parts += ["## Shared flags", table(shared)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
