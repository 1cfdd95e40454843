"""AITER's own Python, run on the CPU. Only its compiled ops and its GPU queries are replaced.

Its signatures, asserts, shuffles, config loaders, lookups and generators are real. The tests take
the release on PyPI, or the checkout that TUNE_TEST_AITER names.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from tests.cpu_aiter import rocm
from tests.tables.samples import old, write
from tuner.aiter.deploy.sources import in_aiter
from tuner.aiter.install import Install
from tuner.backends.ck import pinned
from tuner.devices import parse_target


@functools.cache
def install():
    named = os.environ.get("TUNE_TEST_AITER")
    return Install.at(Path(named) if named else pinned.aiter_release())


def needs(is_there, what):
    if not is_there:
        pytest.skip(f"this AITER has no {what}; set TUNE_TEST_AITER to a newer checkout")


def as_shipped(record, release=None):
    """In this AITER's layout."""
    return record if (release or install()).capabilities.keys_by_gfx else old(record)


def releases():
    """The release on PyPI, and the checkout that TUNE_TEST_AITER names if it is set."""
    return list(dict.fromkeys([Install.at(pinned.aiter_release()), install()]))


def copy(root, tables=None, release=None):
    """An AITER that links to the real one, and ships only the given tables."""
    root, real = Path(root).resolve(), release or install()
    for folder in ("aiter/jit", "aiter/configs/model_configs"):
        (root / folder).mkdir(parents=True)
    for folder in ("", "aiter", "aiter/jit"):
        for path in (real.root / folder).iterdir():
            if not (to := root / folder / path.name).exists() and path.name != "__pycache__":
                # Python follows a link to find which AITER it has.
                to.write_bytes(path.read_bytes()) if path.name == "__init__.py" else to.symlink_to(
                    path
                )
    for path in (real.package / "configs").glob("*.csv"):
        (root / "aiter/configs" / path.name).write_text(path.read_text().partition("\n")[0] + "\n")
    for name, records in (tables or {}).items():
        write(root / "aiter/configs" / name, *(as_shipped(record, real) for record in records))
    return root


def edit(root, file, change):
    """Changes the text of one file in a `copy`, and leaves the real AITER alone."""
    path = in_aiter(Path(root), file)
    for folder in reversed(path.parents):
        if folder.is_symlink() and folder.is_relative_to(root):
            children = list(folder.resolve().iterdir())
            folder.unlink()
            folder.mkdir()
            for child in children:
                (folder / child.name).symlink_to(child)
    text = change(path.read_text())
    assert text != path.read_text()
    path.unlink()
    path.write_text(text)


def environment(root, folder, target="mi300x"):
    """For a process that finds this AITER, and stand-ins for ROCm's tools."""
    device, tools = parse_target(target), Path(folder).resolve() / f"tools-{target}"
    rocm.write_tools(tools, device)
    return {
        "PATH": os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(root), str(Path(__file__).parents[2]), str(tools)]),
        "PYTHONDONTWRITEBYTECODE": "1",
        "HOME": str(tools.parent),
        "AITER_LOG_LEVEL": "ERROR",
        "TUNE_TEST_TARGET": target,
    }


@contextlib.contextmanager
def server(environment, start="start"):
    """Gives `call(name, *arguments)`, which runs a function of `serving` in a process with AITER.

    AITER reads its settings once, so each start is a new process, forked from one that has torch.
    With `start="start_worker"` the process is a race's worker, and no server.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "pandas", "tests.cpu_aiter.serving"])
    from tests.cpu_aiter import serving

    with context.Pool(1) as pool:
        pool.apply(getattr(serving, start), [dict(environment)])
        yield lambda name, *arguments: pool.apply(getattr(serving, name), arguments)
