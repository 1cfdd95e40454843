"""Reads the project's Markdown pages, and runs the commands in their `console` blocks.

In such a block, a line that starts with `$ ` is a command, and the lines below it are its output.
A command may continue after a backslash, or hold a here-document. In the output, a line of `...`
stands for any number of lines, and `...` within a line stands for any part of that line.

`python -m tests.docs.pages PAGE` prints the real output of a page's commands.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SLOW_MARK = "<!-- slow -->"
COPIED_FOLDERS = ("examples", "results")
WIDTH = 100
MAX_FOLDED_LINES, MAX_INDENT = 6, 10
TIMEOUT_S = 1200
# These variables only say where the compiler and CK are, so a page's commands inherit them.
INHERITED = ("TUNE_TOOLCHAIN", "TUNE_ROCM", "TUNE_CK")
_END_OF_COMMAND = "@@ exit status"
_HERE_DOCUMENT = re.compile(r"(?<!<)<<\s*['\"]?(\w+)")


@dataclass
class ShownCommand:
    """A command on a page, with the output that the page shows for it."""

    line: int
    text: str
    output: list[str] = field(default_factory=list)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def shown_commands(page):
    commands = []
    for token in tokens(page):
        if token.type == "fence" and token.info.strip() == "console":
            commands += _parse_block(token.content, first_line=token.map[0] + 2)
    return commands


def _parse_block(block, first_line):
    commands = []
    lines = enumerate(block.splitlines(), first_line)
    for number, line in lines:
        if not line.startswith("$ "):
            assert commands, f"line {number}: a console block must start with '$ '"
            commands[-1].output.append(line)
            continue
        text = [line.removeprefix("$ ")]
        while text[-1].endswith("\\"):
            text.append(next(lines)[1])
        if here_document := _HERE_DOCUMENT.search("\n".join(text)):
            while text[-1] != here_document[1]:
                text.append(next(lines)[1])
        commands.append(ShownCommand(number, "\n".join(text)))
    return commands


def run(commands, folder):
    """Runs the commands in one shell, and returns the output and exit status of each."""
    work = folder / "work"
    for name in COPIED_FOLDERS:
        shutil.copytree(ROOT / name, work / name)
    script = folder / "page.sh"
    script.write_text(
        "".join(f'{command.text}\nprintf "\\n{_END_OF_COMMAND} $?\\n"\n' for command in commands),
        encoding="utf-8",
    )
    shell = subprocess.run(
        ["bash", script],
        cwd=work,
        env=_environment(folder),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=TIMEOUT_S,
    )
    results = re.findall(rf"(.*?)\n{_END_OF_COMMAND} (\d+)\n", shell.stdout, re.DOTALL)
    assert len(results) == len(commands), f"the shell stopped early:\n{shell.stdout}"
    return [(output, int(status)) for output, status in results]


def _environment(folder):
    """Returns the environment of a new user: an empty kernel cache, and `tune` on the path."""
    programs = folder / "bin"
    programs.mkdir()
    for name in ("tune", "tuner"):
        launcher = programs / name
        launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tuner "$@"\n')
        launcher.chmod(0o755)
    environment = {
        name: value
        for name, value in os.environ.items()
        if name in INHERITED or not name.startswith("TUNE_")
    }
    search_path = [str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]
    return environment | {
        "PATH": os.pathsep.join(search_path),
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
        "TUNE_CACHE": str(folder / "cache"),
        "COLUMNS": str(WIDTH),
        "LC_ALL": "C.UTF-8",
    }


def matches(shown, output):
    """Returns whether `output` is what the lines in `shown` describe.

    Blank lines and the lengths of runs of spaces are ignored. A long line may be shown unfolded.
    """
    printed = _significant(output.splitlines())
    # `reached` holds each count of printed lines that the shown lines so far can account for.
    reached = {0}
    for line in _significant(shown):
        if line == "...":
            reached = set(range(min(reached), len(printed) + 1))
            continue
        pattern = re.compile(".*".join(map(re.escape, line.split("..."))))
        reached = {
            end
            for start in reached
            for end in range(start + 1, min(start + MAX_FOLDED_LINES, len(printed)) + 1)
            if (end == start + 1 or len(" ".join(printed[start:end])) > WIDTH - MAX_INDENT)
            if pattern.fullmatch(" ".join(printed[start:end]))
        }
        if not reached:
            return False
    return len(printed) in reached


def _significant(lines):
    return [" ".join(line.split()) for line in lines if line.strip()]


def why_wrong(command, output, status):
    """Returns what is wrong with a command's result, or None if the page is right."""
    if "Traceback (most recent call last)" in output:
        return "it printed a traceback"
    # Status 1 is an answer, such as a failed check. A higher one must not hide behind `...`.
    shows_error = any("error" in line.lower() for line in command.output)
    if status > 1 and not shows_error:
        return f"it exited with status {status}, and the page shows no error"
    if not matches(command.output, output):
        return "its output differs from the page"
    return None


def main():
    commands = shown_commands(Path(sys.argv[1]))
    with tempfile.TemporaryDirectory() as folder:
        results = run(commands, Path(folder))
    for command, (output, _) in zip(commands, results, strict=True):
        print(f"$ {command.text}\n{output}", end="")


if __name__ == "__main__":
    main()
