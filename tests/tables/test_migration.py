"""Results folders as releases 0.1.0 and 0.2.0 wrote them, on scripted GPUs.

Both have made-up imported rows, and a last run that its budget cut short after M=3. That of 0.2.0
also has a spare row, a row that replaced another, and a table and journal entries for AITER.
"""

import shutil
import sqlite3
from pathlib import Path

import pytest

from tests.stand_in import Script, in_threads, installed
from tests.tables.access import choose
from tests.tables.samples import SMALL, WIDE, contents, ours, read, write
from tuner.consumers.export import offers_of
from tuner.devices import DEFAULT_TARGET, Card
from tuner.ops.gemm import Gemm
from tuner.search.journal import Journal, journal_path, read_run_log
from tuner.search.leaderboard import standings
from tuner.tables.store import Tables
from tuner.tabletools.sources import read_sources

STORED, RESULTS = Path(__file__).with_name("stored"), Path("results")
TABLE = RESULTS / "gfx942_cu304/gemm.csv"
SHAPE = Gemm(M=16, N=512, K=7168, dtype="int8")

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")
each_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])


def restore(release):
    shutil.copytree(STORED / release / "gfx942_cu304", TABLE.parent)
    journal_path(RESULTS).parent.mkdir()
    shutil.copy(STORED / release / "journal.sqlite", journal_path(RESULTS))


def filled(record):
    return {name: cell for name, cell in record.items() if cell}


@pytest.mark.parametrize(("release", "rows", "imported"), [("0.1.0", 11, 4), ("0.2.0", 10, 2)])
def test_every_value_is_read_and_each_row_has_its_origin(release, rows, imported):
    restore(release)
    sources = read_sources([RESULTS])
    for table in sources.tables:
        for row, line in zip(table.rows, read(table.path), strict=True):
            moved = {"_tag"} | (
                {"baseline", "baseline_us", "aiter_us"} if table.name == "aiter" else set()
            )
            assert {
                n: t for n, t in filled(line).items() if n not in moved
            }.items() <= row.record().items()
            if table.name == "aiter":
                assert row["dispatch_baseline_us"] == line["baseline_us"]
                assert row["baseline_us"] == line.get("aiter_us", "")
    assert len(sources.rows()) == rows
    assert sum(row.is_imported for row in sources.rows()) == imported


@each_release
def test_lookup_serves_them_and_a_merge_loses_nothing(tune, release):
    restore(release)
    answer = choose(SHAPE)
    assert (answer.tier, answer.candidate.kernel) == ("exact", WIDE)
    before = contents(RESULTS)
    assert tune("merge -o results", STORED / release).exit_code == 0
    assert contents(RESULTS) == before
    assert tune("merge results -o copy").exit_code == 0
    copied, stored = (read_sources([Path(name)]).rows() for name in ("copy", "results"))
    assert [filled(row.record()) for row in copied] == [filled(row.record()) for row in stored]


def test_a_spare_row_is_its_cards_row_and_aiters_time_is_the_baseline_of_its_table():
    restore("0.2.0")
    assert choose(SHAPE.resized(128)).row.card == "MI300X"
    offers = offers_of(Tables(RESULTS), "aiter", [DEFAULT_TARGET])
    gains = {rows[0].problem.M: rows[0].gain for rows in offers.shapes if rows[0].gain}
    assert gains == pytest.approx(dict.fromkeys((1, 16, 128), 50 / 30), rel=0.01)


def test_a_kernel_that_an_old_row_replaced_does_not_return_in_a_merge(tune):
    restore("0.2.0")
    older = ours(kernelName=SMALL, us=20, card="MI300X", date="2026-01-01", driver="stand-in 1")
    tune("merge -o results", write("older.csv", older))
    assert choose(SHAPE).candidate.kernel == WIDE


@each_release
def test_the_journal_gives_its_log_without_a_write_and_keeps_its_timings(release):
    restore(release)
    stored = sqlite3.connect(STORED / release / "journal.sqlite")
    trials = stored.execute("SELECT * FROM trials").fetchall()
    before = journal_path(RESULTS).read_bytes()
    races = read_run_log(RESULTS, 10).races
    assert journal_path(RESULTS).read_bytes() == before
    journal = Journal(RESULTS, "another command")
    past = journal.past_timings(Card(DEFAULT_TARGET, Script().driver, ""))
    for race in races:
        timed = {
            standing.candidate
            for standing in standings(race)
            if standing.time_us and not standing.stage
        }
        assert past[race.problem]().keys() == timed != set()
    assert len(races) == 4
    upgraded = sqlite3.connect(journal_path(RESULTS))
    assert upgraded.execute("SELECT * FROM trials").fetchall() == trials
    for_aiter = upgraded.execute("SELECT count(*) FROM shapes WHERE consumer = 'aiter'")
    assert for_aiter.fetchone()[0] == (4 if release == "0.2.0" else 0)


@each_release
def test_tuning_goes_on_in_the_folder_and_the_other_rows_keep_their_cells(tune, release):
    restore(release)
    before = [filled(row) for row in read(TABLE) if row["N"] != "64"]
    with installed(in_threads(Script())):
        done = tune("gemm --M 3,5 --N 64 --K 448 --dtype int8 --backend vendor")
    assert [line.split()[-1] for line in done.stdout.splitlines()[3:5]] == ["refreshed", "added"]
    assert [filled(row) for row in read(TABLE) if row["N"] != "64"] == before
