"""Merging is commutative, associative and idempotent, down to the bytes."""

import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tables.access import choose
from tests.tables.samples import SMALL, UNLISTED, WIDE, contents, ours, read, write
from tuner.ops.gemm import Gemm
from tuner.tabletools.merge import merge

DAYS = [f"2026-08-2{day}T02:00:00Z" for day in (1, 2, 3)]
SHAPE = Gemm(M=16, N=512, K=7168, dtype="int8")

records = st.builds(
    ours,
    kernelName=st.sampled_from([WIDE, SMALL, UNLISTED]),
    us=st.sampled_from([0, 10, 11, 14]),
    date=st.sampled_from(["", *DAYS]),
    card=st.sampled_from(["MI300X", "MI300X", "MI300X", "MI325X", ""]),
    status=st.sampled_from(["", "", "", "verified", "slow", "replaced", "wrong"]),
    build=st.sampled_from(["", "b1", "b2"]),
    driver=st.sampled_from(["d1", "d2"]),
    scope=st.sampled_from(["", "ck", "ck vendor"]),
    owner=st.sampled_from(["", "ana", "bo"]),
    prod_us=st.sampled_from(["", "7", "8"]),
)
tables = st.sampled_from(["gemm.csv"] * 4 + ["gemm.aiter.csv", "gemm.predicted.csv"])
files = st.lists(
    st.tuples(tables, st.lists(records, min_size=1, max_size=3)), min_size=2, max_size=5
)


class Merger:
    """Writes inputs and merges them, each time into a new folder."""

    def __init__(self, folder):
        self._folders = (Path(folder, str(number)) for number in itertools.count())

    def file(self, name, *rows):
        if "predicted" in name:
            rows = [
                row | {"us": "", "predicted_us": row["us"], "card": "", "status": ""}
                for row in rows
            ]
        return write(next(self._folders) / name, *rows)

    def merged(self, *inputs):
        output = next(self._folders)
        merge(inputs, output)
        return output

    def in_random_groups(self, inputs, random):
        if len(inputs) == 1:
            return inputs[0]
        cut = random.randrange(1, len(inputs))
        return self.merged(
            *(self.in_random_groups(g, random) for g in (inputs[:cut], inputs[cut:]))
        )


@pytest.mark.slow
@settings(max_examples=100)
@given(files, st.randoms(use_true_random=False))
def test_any_order_grouping_and_repetition_give_the_same_bytes(given_files, random):
    with tempfile.TemporaryDirectory() as folder:
        merger = Merger(folder)
        inputs = [merger.file(name, *rows) for name, rows in given_files]
        at_once = merger.merged(*inputs)
        expected = contents(at_once)
        inputs += random.sample(inputs, 2)
        random.shuffle(inputs)
        assert contents(merger.merged(*inputs)) == expected
        assert contents(merger.in_random_groups(inputs, random)) == expected
        one_at_a_time = merger.merged(inputs[0])
        for each in inputs:
            merge([each], one_at_a_time)
        assert contents(one_at_a_time) == expected
        assert not merge([*inputs, one_at_a_time], at_once).changed


def test_a_kernel_that_was_timed_again_loses_in_every_order(tmp_path):
    merger = Merger(tmp_path)
    timings = zip((WIDE, SMALL, WIDE), (10, 11, 14), DAYS, strict=True)
    inputs = [merger.file("t.csv", ours(kernelName=k, us=us, date=day)) for k, us, day in timings]
    for first, *others in itertools.permutations(inputs):
        output = merger.merged(first)
        for each in others:
            merge([each], output)
        assert [row["us"] for row in read(output / "gfx942_cu304/gemm.csv")] == ["11"]


def test_a_refutation_outlives_its_shapes_last_row_and_follows_a_single_table(tmp_path):
    merger, row = Merger(tmp_path), ours(card="MI300X", build="b1", date=DAYS[1])
    refuted = merger.merged(merger.file("t.csv", row | {"status": "wrong"}, row | {"M": 4096}))
    later = merger.file("t.csv", row | {"date": DAYS[2]})
    output = merger.merged(refuted / "gfx942_cu304/gemm.csv", later)
    assert [row["M"] for row in read(output / "gfx942_cu304/gemm.csv")] == ["4096"]
    assert choose(SHAPE, output).candidate.kernel == "torch"
