"""Random runs, faults, verifications and merges lose no good row, and revive no wrong kernel."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.stand_in import Notes, Script, ScriptedBench, ThreadExecutor, pretend_to_compile
from tests.tables.access import choose
from tests.tables.samples import SMALL, UNLISTED, WIDE, theirs, write
from tuner.aiter.consumer import Aiter
from tuner.backends.ck.recipe import CkRecipe
from tuner.build.recipe import Failure
from tuner.consumers.dispatch import Dispatch
from tuner.consumers.export import offers_of
from tuner.devices import CARDS, DEFAULT_TARGET
from tuner.kernels.space import Space
from tuner.ops.gemm import Gemm
from tuner.search import run
from tuner.search.journal import Journal
from tuner.search.request import Request
from tuner.search.ruling import ExistingRows
from tuner.tables.file import TableFile
from tuner.tables.layout import DISPATCH, TableId, tables_in
from tuner.tables.row import RowStatus
from tuner.tables.store import Tables
from tuner.tables.verification import Verification, record_verification
from tuner.tabletools.merge import merge

AITER = Aiter(install=None)
SIBLINGS = ("MI300X", "MI325X")
VERDICTS = (RowStatus.VERIFIED, RowStatus.SLOW, RowStatus.WRONG)
TRUE_US = {WIDE: 50, SMALL: 60, UNLISTED: 70, "torch": 80}
ASSEMBLY = "_ZN5aiter_gemmE"
SHAPES = [Gemm(M=size, N=512, K=7168, dtype="int8") for size in (3, 17)]

shapes = st.lists(st.sampled_from(SHAPES), min_size=1, unique=True)
ck_kernel = st.sampled_from([WIDE, SMALL, UNLISTED])
kernels = st.lists(ck_kernel, max_size=2, unique=True)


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
        self.best, self.refuted, self.imported, self.backups = {}, set(), set(), []

    def teardown(self):
        self.stack.close()

    def tune(self, shapes, kernels, results=None, bench=ScriptedBench, compiler=None, **script):
        consumers = script.pop("consumers", [Dispatch()])
        executor = ThreadExecutor([bench(Script(times_us=TRUE_US, **script), 0)])
        executor.compilers = [compiler or pretend_to_compile]
        request = Request(
            shapes,
            results or self.results,
            backends=("ck", "vendor") if kernels else ("vendor",),
            space=Space({"split_k": (1,)}, tuple(kernels)) if kernels else Space(),
            consumers=consumers,
        )
        return run.tune(request, executor, Notes())

    def node(self, is_a_copy):
        node = self.folder / f"node{next(self.numbers)}"
        if is_a_copy and self.results.exists():
            shutil.copytree(self.results, node)
        node.mkdir(exist_ok=True)
        return node

    def refute(self, consumer, shape, kernel):
        """From now on the kernel must not serve the shape, and a slower one may take its place."""
        self.refuted.add((consumer, shape, kernel))
        for name in (DISPATCH, AITER.name):
            self.best.pop((name, shape, "MI300X"), None)

    @rule(shapes=shapes, kernels=kernels, driver=st.sampled_from(["stand-in 1", "stand-in 2"]))
    def plain_run(self, shapes, kernels, driver):
        for outcome in self.tune(shapes, kernels, driver=driver):
            if outcome.row:
                sound = (k for k in kernels if (DISPATCH, outcome.problem, k) not in self.refuted)
                offered_us = min(TRUE_US[kernel] for kernel in [*sound, "torch"])
                assert TRUE_US[self.own_row(outcome.problem)["kernelName"]] <= offered_us

    @rule(shapes=shapes, kernel=ck_kernel, with_dispatch=st.booleans())
    def run_for_aiter(self, shapes, kernel, with_dispatch):
        self.tune(shapes, [kernel], consumers=[Dispatch(), AITER] if with_dispatch else [AITER])

    @rule(shape=st.sampled_from(SHAPES), victim=ck_kernel, elsewhere=st.booleans())
    def a_kernel_is_wrong(self, shape, victim, elsewhere):
        results = self.node(is_a_copy=False) if elsewhere else self.results
        both = [Dispatch(), AITER]
        self.tune([shape], [victim], results, consumers=both, faults={victim: "wrong"})
        if elsewhere:
            merge([results], self.results)
        for consumer in both:
            self.refute(consumer.name, shape, victim)

    @rule(shape=st.sampled_from(SHAPES), status=st.sampled_from(VERDICTS))
    def an_export_is_verified(self, shape, status):
        for row in self.offered(shape)[:1]:
            verification = Verification(row, status)
            record_verification(Tables(self.results), AITER.name, DEFAULT_TARGET, [verification])
            if status is RowStatus.WRONG:
                self.refute(AITER.name, shape, row["kernelName"])

    @rule()
    def a_backup_is_made(self):
        self.backups.append(self.node(is_a_copy=True))

    @precondition(lambda self: any(map(tables_in, self.backups)))
    @rule(data=st.data(), into_an_empty_folder=st.booleans())
    def a_backup_is_merged(self, data, into_an_empty_folder):
        backup = data.draw(st.sampled_from([each for each in self.backups if tables_in(each)]))
        if into_an_empty_folder and tables_in(self.results):
            earlier = self.results.rename(self.folder / f"node{next(self.numbers)}")
            merge([backup, earlier], self.results)
        else:
            merge([backup], self.results)

    @rule(shapes=shapes, kernels=kernels, lasting=st.booleans())
    def compiles_fail(self, shapes, kernels, lasting):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        self.tune(shapes, kernels, compiler=lambda _: Failure("no compiler", lasting))
        shutil.rmtree(self.folder / "cache", ignore_errors=True)

    @rule(shapes=shapes, kernels=kernels, victim=st.sampled_from(list(TRUE_US)))
    def memory_runs_out(self, shapes, kernels, victim):
        self.tune(shapes, kernels, faults={victim: "no memory"})

    @rule(shapes=shapes, kernels=kernels, writes=st.integers(0, 2))
    def killed_while_saving(self, shapes, kernels, writes):
        """The kill comes after so many files are written, or else before the journal is."""
        left, save = itertools.count(writes, -1), TableFile.save

        def save_or_die(*arguments):
            if next(left) == 0:
                raise Killed
            save(*arguments)

        with (
            mock.patch.object(TableFile, "save", save_or_die),
            mock.patch.object(Journal, "record", side_effect=Killed),
            contextlib.suppress(Killed),
        ):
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
        node = self.node(from_a_copy)
        drivers = {row["driver"] for shape in SHAPES if (row := self.own_row(shape))}
        # Times under two drivers do not compare, so there the newer row would win.
        if len(drivers) < 2:
            self.tune(shapes, kernels, node, driver=min(drivers, default="stand-in 1"))
            merge([node], self.results)

    @rule(shape=st.sampled_from(SHAPES))
    def assembly_is_imported(self, shape):
        row = theirs(M=shape.M, kernelName=ASSEMBLY, us=40)
        merge([write(self.folder / "a8w8_tuned_gemm.csv", row)], self.results)
        self.imported.add(shape)

    def own_row(self, shape, name=DISPATCH, device=DEFAULT_TARGET):
        return ExistingRows.read(
            Tables(self.results), TableId(device.key, "gemm", name), shape, device
        ).own

    def offered(self, shape):
        offers = offers_of(Tables(self.results), AITER.name, [DEFAULT_TARGET])
        rows = (row for rows in offers.shapes for row in rows)
        return [row for row in rows if row.problem == shape and row["backend"] == "ck"]

    @invariant()
    def no_good_row_is_lost_or_slower(self):
        for name, shape, card in itertools.product((DISPATCH, AITER.name), SHAPES, SIBLINGS):
            row = self.own_row(shape, name, CARDS[card.lower()])
            if (name, shape, card) in self.best:
                assert row is not None
                assert TRUE_US[row["kernelName"]] <= self.best[name, shape, card]
            if row:
                self.best[name, shape, card] = TRUE_US[row["kernelName"]]

    @invariant()
    def no_refuted_kernel_is_dispatched_or_exported(self):
        for consumer, shape, kernel in self.refuted:
            if consumer == DISPATCH:
                assert choose(shape, self.results).candidate.kernel != kernel
            else:
                assert kernel not in [row["kernelName"] for row in self.offered(shape)]

    @invariant()
    def imported_rows_that_nobody_raced_stay(self):
        rows = Tables(self.results).rows(TableId(DEFAULT_TARGET.key, "gemm"))
        assert {row.problem for row in rows if row["kernelName"] == ASSEMBLY} == self.imported
        assert len({row.identity for row in rows}) == len(rows)


TestRows = Rows.TestCase
TestRows.settings = settings(max_examples=20, stateful_step_count=12)
