import sys

from tuner.cli.terminal import print_table

NAME = "[red]" + "k" * 70


def test_narrow_terminal_puts_the_whole_name_under_its_row(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    print_table("title", ["M", "winner", "us"], [["1", NAME, "2.5"], ["16", "torch", "3.0"]])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[3:] == [["1", "2.5"], [NAME], ["16", "3.0"], ["torch"]]
