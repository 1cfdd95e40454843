"""Fetches a part of a toolchain into the user's cache: once, by hash, and without installing it."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from tuner import settings
from tuner.build.recipe import content_hash
from tuner.errors import TuneError
from tuner.files import unwritable
from tuner.paths import toolchain_dir

DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")


class Wheel(NamedTuple):
    """Identifies one wheel on PyPI."""

    requirement: str
    sha256: str
    python: str = "3.11"
    """The Python version to ask pip for, if the release has one wheel for each version."""


def part(name: str, pins: object, megabytes: int, fill: Callable[[Path], None]) -> Path:
    """Returns the folder of a part of the toolchain, after fetching the part if it is missing.

    Args:
        name: The part's name, for messages and for its folder.
        pins: Everything that decides its content. A change of pins gives a new folder.
        megabytes: The size of the download, for the notice.
        fill: Puts the content into the empty folder that it is given.

    Raises:
        TuneError: If fetching is forbidden, or fails.
    """
    stamp = _stamp(name, pins)
    folder = stamp.parent
    if stamp.exists():
        return folder
    if settings.is_offline():
        raise TuneError(
            f"the toolchain's {name} is not in {folder.parent}, and --offline forbids fetching "
            "it; run `tune setup` first, or set TUNE_ROCM and TUNE_CK to your own"
        )
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise TuneError(f"the pinned {name} is for Linux on x86-64; set TUNE_ROCM and TUNE_CK")
    import filelock

    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock"):
            if not stamp.exists():
                print(f"Fetching {name} ({megabytes} MB) into {folder}, once.", file=sys.stderr)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                shutil.rmtree(downloads(folder))
                stamp.touch()
    except OSError as error:
        raise unwritable(folder, error) from None
    return folder


def is_fetched(name: str, pins: object) -> bool:
    return _stamp(name, pins).exists()


def _stamp(name: str, pins: object) -> Path:
    """Returns the file that marks a part's folder as complete."""
    return toolchain_dir() / f"{name}-{content_hash(pins)[:8]}" / ".complete"


def downloads(folder: Path) -> Path:
    """Returns a part's download folder. It lies beside the part, so that a fetch can resume."""
    beside = folder.with_name(f"{folder.name}.downloads")
    beside.mkdir(exist_ok=True)
    return beside


def unpack_wheel(wheel: Wheel, folder: Path, wanted: Mapping[str, str] | None = None) -> None:
    """Downloads a wheel with pip, so that the user's index, proxy and certificates apply.

    Args:
        wheel: What to download.
        folder: The part's folder, to unpack into.
        wanted: The folders to unpack, each with its new name. By default, all of the wheel.
    """
    store = downloads(folder)
    requirements = store / "requirements.txt"
    requirements.write_text(f"{wheel.requirement} --hash=sha256:{wheel.sha256}\n")
    command = [
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"),
        f"--python-version={wheel.python}",
        *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in (27, 28, 34)),
        *("--disable-pip-version-check", f"--dest={store}", f"--requirement={requirements}"),
    ]
    # Constraints that protect the user's installed Triton do not concern a wheel that we unpack.
    environment = os.environ | {"PIP_CONSTRAINT": os.devnull, "TMPDIR": str(store)}
    done = subprocess.run(command, stdout=2, stderr=subprocess.PIPE, text=True, env=environment)
    if done.returncode:
        raise failed(wheel.requirement, done.stderr.strip().rpartition("ERROR: ")[2])
    with zipfile.ZipFile(next(store.glob("*.whl"))) as archive:
        for member in archive.infolist():
            for source, target in (wanted or {"": ""}).items():
                if member.filename.startswith(source):
                    member.filename = target + member.filename.removeprefix(source)
                    archive.extract(member, folder)
                    break


def install_conda(packages: str, prefix: Path) -> None:
    """Installs conda-forge's packages, given as lines of a sha256 and a path in the channel."""
    import asyncio

    import rattler

    channel = rattler.Channel("conda-forge").base_url.rstrip("/")
    records = []
    for line in packages.splitlines():
        sha256, path = line.split()
        subdir, file = path.split("/")
        name, version, build = file.removesuffix(".conda").rsplit("-", 2)
        package = rattler.PackageRecord(
            name, version, rattler.BuildString(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        records.append(rattler.RepoDataRecord(package, file, f"{channel}/{path}", channel))
    try:
        asyncio.run(rattler.install(records, prefix, cache_dir=downloads(prefix)))
    except Exception as error:  # rattler's errors share no base class
        raise failed("packages from conda-forge", error) from None


def failed(what: str, cause: object) -> TuneError:
    """Returns the error for a failed download, with the remedy that fits its cause."""
    if full := DISK_FULL.search(str(cause)):
        return TuneError(
            f"could not fetch {what} into {toolchain_dir()}: {full[0].lower()}; "
            "free 3 GB there, or set TUNE_TOOLCHAIN to a folder on another disk"
        )
    return TuneError(
        f"could not fetch {what}: {cause}; check the network and run `tune setup` again, "
        "or set TUNE_ROCM and TUNE_CK to your own"
    )
