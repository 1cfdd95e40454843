"""The export folder and its scripts, with parts that belong to no real consumer."""

import importlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.export.interruptions import killed_at
from tuner.errors import TuneError
from tuner.export import deploy, folder
from tuner.export.folder import Part

pytestmark = pytest.mark.slow  # starts many shells
HOOK = """
from tuner.export.deploy import DeployError, NoCompilerError

def apply(context):
    print("echo this is not for the shell")
    if context.environment.get("MACHINE") != context.settings["machine"]:
        raise DeployError("it is for another machine")
    return {"SEEN": context.environment.get("TILES", "nothing")}

def build(context):
    if context.settings.get("error"):
        raise DeployError(context.settings["error"])
    raise NoCompilerError("cc is missing")
"""


@pytest.fixture(autouse=True)
def _in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hook(monkeypatch):
    Path("hooks").mkdir()
    Path("hooks/machine_hook.py").write_text(HOOK)
    monkeypatch.syspath_prepend(Path("hooks").resolve())
    monkeypatch.delitem(sys.modules, "machine_hook", raising=False)
    return importlib.import_module("machine_hook")


def tiles(text="old"):
    return Part("tiles", {"tiles/a": text, "tiles/b": text}, {"TILES": "{export}/tiles"})


def write(*parts, top="export", **options):
    return folder.write(Path(top), parts, print, **options)


def run(command, shell="bash", **variables):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    environment = {"PATH": os.environ["PATH"], "PYTHON": sys.executable, **variables}
    return subprocess.run([shell, "-c", command], capture_output=True, text=True, env=environment)


def served(top="export"):
    return run(f"source {top}/apply.sh && cat $TILES/a $TILES/b").stdout


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_a_shell_applies_an_export_through_a_link_and_undoes_it(shell):
    write(tiles(), top="it's $(here)")
    Path("link.sh").symlink_to("it's $(here)/apply.sh")
    commands = 'set -eu; . ./link.sh; cat "$TILES/a"; . "$TOP/undo.sh"; echo " $TILES"'
    done = run(commands, shell, TOP="it's $(here)", TILES="mine")
    assert (done.stdout, done.stderr) == ("old mine\n", "")


@pytest.mark.parametrize(
    ("shell", "command"),
    [("dash", "."), ("dash", "dash"), ("bash", "bash"), ("zsh", "zsh")],
)
def test_a_use_that_cannot_set_variables_fails_and_names_the_remedy(shell, command):
    write(tiles())
    done = run(f"{command} export/apply.sh", shell)
    assert done.returncode == 2
    assert "source apply.sh" in done.stderr


@pytest.mark.parametrize("command", ["sh ", "zsh ", ""])
def test_any_shell_runs_the_build(command, hook):
    write(Part("machine", hook=hook, settings={}))
    done = run(f"{command}export/build.sh", command.strip() or "bash")
    assert (done.returncode, done.stderr) == (1, "error: cc is missing\n")


def test_a_part_that_does_not_fit_is_left_out_alone(hook):
    write(tiles(), Part("machine", variables={"ON": "1"}, hook=hook, settings={"machine": "a"}))
    command = "source export/apply.sh && cat $TILES/a && echo ,$ON,$(basename x$SEEN)"
    assert run(command, MACHINE="a").stdout == "old,1,tiles\n"
    elsewhere = run(command, MACHINE="b")
    assert elsewhere.stdout == "old,,x\n"
    assert "left out machine: it is for another machine" in elsewhere.stderr


@pytest.mark.parametrize("name", ["tiles/b", "export.json", "deploy/tuner/export/deploy.py"])
def test_a_file_that_was_cut_short_applies_nothing_until_the_next_export(name):
    write(tiles())
    os.truncate(f"export/{name}", Path("export", name).stat().st_size // 2)
    done = run("source export/apply.sh; echo $? $TILES")
    assert done.stdout == "1\n"
    (line,) = done.stderr.splitlines()
    assert "damaged" in line
    write(tiles())
    assert served() == "oldold"


def test_a_running_server_keeps_its_files_when_a_new_export_arrives():
    write(tiles())
    running = run("source export/apply.sh && printf %s $TILES").stdout
    write(tiles("new"))
    assert (served(), Path(running, "a").read_text()) == ("newnew", "old")


def test_a_failed_build_leaves_the_old_export_and_a_missing_compiler_asks_for_a_build(hook):
    write(tiles())
    with pytest.raises(TuneError, match="unknown type"):
        write(tiles("new"), Part("machine", hook=hook, settings={"error": "unknown type"}))
    assert served() == "oldold"
    assert "build.sh" in write(Part("machine", hook=hook, settings={}))
    assert "build.sh" not in write(tiles())


def test_an_empty_part_removes_its_files_and_other_parts_stay_if_asked():
    assert write(Part("tiles")) == ""
    assert not Path("export").exists()
    write(tiles(), Part("results", {"results.csv": "# ours\n"}))
    write(Part("results"), keeps_others=True)
    assert not os.path.lexists("export/results.csv")
    assert served() == "oldold"
    write(Part("results"))
    assert served() == ""


def test_a_kept_hook_that_no_longer_imports_costs_only_its_own_part(hook):
    Path(hook.__file__).write_text("from tuner.export.deploy import a_name_of_an_old_release")
    write(Part("machine", hook=hook, settings={}), builds=False)
    write(tiles(), keeps_others=True, builds=False)
    assert served() == "oldold"


@pytest.mark.parametrize("keeps_links", [True, False])
def test_a_copy_works_and_takes_a_new_export(keeps_links):
    write(tiles())
    shutil.copytree("export", "copy", symlinks=keeps_links)
    shutil.rmtree("export")
    assert served("copy") == "oldold"
    write(tiles("new"), top="copy")
    assert served("copy") == "newnew"


@pytest.mark.parametrize("name", ["build.sh", "results.csv", "deploy/mine"])
def test_a_file_of_the_users_is_never_replaced(name):
    mine = Path("export", name)
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(TuneError, match="not from an export"):
        write(Part("results", {"results.csv": "# ours\n"}))
    assert mine.read_text() == "mine"


def test_undo_keeps_what_the_user_changed_since():
    write(Part("switches", variables={"A": "1", "B": "1", "C": "/ours"}))
    applied = deploy.applied(Path("export/current").resolve(), {"A": ""}, print)
    changed = applied | {"B": "10", "C": "/first:/ours:/last"}
    assert deploy.without_export(changed) == {"A": "", "B": "10", "C": "/first:/last"}


def test_a_kill_before_any_step_leaves_the_old_export_or_the_new_one():
    write(tiles(), top="old")
    outcomes = []

    def export():
        write(tiles("new"), Part("results", {"results.csv": "# ours\n"}))

    for step in itertools.count():
        shutil.rmtree("export", ignore_errors=True)
        shutil.copytree("old", "export", symlinks=True)
        if not killed_at(step, export):
            break
        version = Path("export/apply.sh").resolve().parent
        files = Path(deploy.applied(version, {}, print)["TILES"])
        outcomes.append((files / "a").read_text() + (files / "b").read_text())
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["oldold", "newnew"]
