import re

import click

from tuner import cli
from tuner.cli.help import COMMAND_GROUPS


def test_every_command_has_a_group_and_the_main_job_comes_first(tune):
    grouped = {name for names in COMMAND_GROUPS.values() for name in names}
    assert set(cli.tune.list_commands(click.Context(cli.tune))) <= grouped
    assert re.search(r"\nTune:\n  run ", tune("--help").stdout)


def test_a_tuning_command_lists_each_flag_once_under_its_group(tune):
    sections = dict(re.findall(r"\n([A-Z][a-z ]+):\n((?:  .*\n)+)", tune("gemm --help").stdout))
    assert list(sections) == [
        "Shapes",
        "What to search",
        "What to tune for",
        "How to run",
        "Output",
    ]
    flags = re.findall(r"^  (?:-h, )?(--[\w-]+)", "".join(sections.values()), re.M)
    command = cli.tune.get_command(None, "gemm")
    assert sorted(flags) == sorted(["--help", *(option.opts[0] for option in command.params)])
