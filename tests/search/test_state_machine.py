"""Random sequences of runs, faults, other writers and merges lose no good row, and slow none."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor, pretend_to_compile
from tests.tables.samples import SMALL, UNLISTED, WIDE, theirs, write
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Failure
from tuner.devices import DEFAULT_TARGET
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.search import run
from tuner.search.journal import Journal
from tuner.search.request import Request
from tuner.tables import store
from tuner.tables.lookup import Tables
from tuner.tables.policy import card_of
from tuner.tabletools.merge import merge

TRUE_US = {WIDE: 50, SMALL: 60, UNLISTED: 70, "torch": 80}
ASSEMBLY = "_ZN5aiter_gemmE"
SHAPES = [Gemm(M=size, N=512, K=7168, dtype="int8") for size in (3, 17)]

shapes = st.lists(st.sampled_from(SHAPES), min_size=1, unique=True)
kernels = st.lists(st.sampled_from([WIDE, SMALL, UNLISTED]), max_size=2, unique=True)


class Killed(BaseException):
    """Stands for SIGKILL: nothing in the product handles it."""


class Rows(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(mock.patch.dict(os.environ, TUNE_CACHE=f"{self.folder}/cache"))
        self.stack.enter_context(mock.patch.object(CkRecipe, "toolchain", lambda *_: "pretended"))
        self.results, self.numbers = self.folder / "results", itertools.count()
        self.best, self.best_export_us, self.imported = {}, {}, set()

    def teardown(self):
        self.stack.close()

    def tune(self, shapes, kernels, results=None, bench=ScriptedBench, compiler=None, **script):
        space = Space({"split_k": (1,)}, tuple(kernels), exportable=script.pop("exportable", False))
        executor = ThreadExecutor([bench(Script(times_us=TRUE_US, **script), 0)])
        executor.compilers = [compiler or pretend_to_compile]
        request = Request(
            shapes,
            results or self.results,
            backends=("ck", "vendor") if kernels else ("vendor",),
            space=space if kernels else Space(),
        )
        return run.tune(request, executor, Notes())

    @rule(shapes=shapes, kernels=kernels, driver=st.sampled_from(["stand-in 1", "stand-in 2"]))
    def plain_run(self, shapes, kernels, driver):
        for outcome in self.tune(shapes, kernels, driver=driver):
            if outcome.row:
                offered_us = min(TRUE_US[kernel] for kernel in [*kernels, "torch"])
                assert TRUE_US[self.served(outcome.problem)["kernelName"]] <= offered_us

    @rule(shapes=shapes, kernel=st.sampled_from([WIDE, SMALL, UNLISTED]))
    def run_for_aiter(self, shapes, kernel):
        self.tune(shapes, [kernel], exportable=True)

    @rule(shapes=shapes, kernels=kernels, lasting=st.booleans())
    def compiles_fail(self, shapes, kernels, lasting):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        self.tune(shapes, kernels, compiler=lambda _: Failure("no compiler", lasting))
        shutil.rmtree(self.folder / "cache", ignore_errors=True)

    @rule(shapes=shapes, kernels=kernels, victim=st.sampled_from(list(TRUE_US)))
    def memory_runs_out(self, shapes, kernels, victim):
        self.tune(shapes, kernels, faults={victim: "no memory"})

    @rule(shapes=shapes, kernels=kernels, before_the_journal=st.booleans())
    def killed_while_saving(self, shapes, kernels, before_the_journal):
        where = (Journal, "record") if before_the_journal else (store, "write_atomically")
        store.state_dir(self.results)
        with mock.patch.object(*where, side_effect=Killed), contextlib.suppress(Killed):
            self.tune(shapes, kernels)

    @rule(shape=st.sampled_from(SHAPES), kernels=kernels, others=kernels)
    def another_run_writes_meanwhile(self, shape, kernels, others):
        machine = self

        class Overtaken(ScriptedBench):
            def discover(self, problem, backend):
                machine.tune([shape], others)
                machine.no_good_row_is_lost_or_slower()
                return []

        self.tune([shape], kernels, bench=Overtaken)

    @rule(shapes=shapes, kernels=kernels)
    def another_card_runs(self, shapes, kernels):
        self.tune(shapes, kernels, cards=("mi325x",), scale=0.9)

    @rule(shapes=shapes, kernels=kernels, from_a_copy=st.booleans())
    def another_node_is_merged(self, shapes, kernels, from_a_copy):
        node = self.folder / f"node{next(self.numbers)}"
        if from_a_copy and self.results.exists():
            shutil.copytree(self.results, node)
        drivers = {row["driver"] for shape in SHAPES if (row := self.served(shape))}
        # Times under two drivers do not compare, so there the newer row would win.
        if len(drivers) < 2:
            self.tune(shapes, kernels, node, driver=min(drivers, default="stand-in 1"))
            merge([node], self.results)

    @rule(shape=st.sampled_from(SHAPES))
    def assembly_is_imported(self, shape):
        row = theirs(M=shape.M, kernelName=ASSEMBLY, us=40)
        merge([write(self.folder / "a8w8_tuned_gemm.csv", row)], self.results)
        self.imported.add(shape)

    def served(self, shape):
        choices = Tables(self.results, DEFAULT_TARGET).choices(shape)
        rows = (choice.row for choice in choices if choice.row and not choice.objection)
        return next((row for row in rows if row.problem == shape), None)

    @invariant()
    def no_good_row_is_lost_or_slower(self):
        for shape in SHAPES:
            row = self.served(shape)
            if shape in self.best:
                time_us, card = self.best[shape]
                assert row is not None
                assert (TRUE_US[row["kernelName"]] <= time_us, card_of(row)) == (True, card)
            if row:
                self.best[shape] = TRUE_US[row["kernelName"]], card_of(row)

    @invariant()
    def no_exportable_row_is_lost_or_slower(self):
        path = store.table_path(self.results, DEFAULT_TARGET.key, "gemm", store.Kind.EXPORTABLE)
        held_us = {r.problem: TRUE_US[r["kernelName"]] for r in store.read_table(path, "gemm")}
        assert all(held_us[shape] <= time_us for shape, time_us in self.best_export_us.items())
        self.best_export_us = held_us

    @invariant()
    def imported_rows_that_nobody_raced_stay(self):
        rows = store.read_table(store.table_path(self.results, DEFAULT_TARGET.key, "gemm"), "gemm")
        assert {row.problem for row in rows if row["kernelName"] == ASSEMBLY} == self.imported
        assert len({row.identity for row in rows}) == len(rows)


TestRows = Rows.TestCase
TestRows.settings = settings(max_examples=20, stateful_step_count=12)
