"""What the tests of classic CK's GEMM families share."""

import csv
from pathlib import Path

import pytest

from tests import rig
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.space import Space
from tuner.measure.trial import Status

KERNEL_LISTS = Path(__file__).parents[4] / "shared/data/aiter-kernel-lists.csv"


def assert_right(built, device=DEFAULT_TARGET):
    verdict = rig.check(built, device)
    assert verdict.status is Status.PASSED, verdict


def assert_holds_aiters_list(family, problem, listed_as, device=DEFAULT_TARGET):
    """All of it, and ten times as many, each under a name that reads back as the same kernel."""
    if not KERNEL_LISTS.exists():
        pytest.skip("needs AITER's kernel lists")
    rows = csv.DictReader(KERNEL_LISTS.read_text().splitlines())
    theirs = {row["kernelName"] for row in rows if row["family"] == listed_as}
    names = family.names(problem)
    ours = family.kernels(problem, device, Space())[0].records()
    by_name = {names.format(kernel): kernel for kernel in ours}
    assert theirs and theirs - set(by_name) == set()
    assert len(by_name) == len(ours) >= 10 * len(theirs)
    assert all(names.parse(name) == by_name[name] for name in list(by_name)[:: len(ours) // 50])


def best(family, problem, device=DEFAULT_TARGET, **space):
    return [entry.candidate for entry in family.rank(problem, device, Space(**space), 50).entries]
