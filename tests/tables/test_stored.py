"""Tables and a journal as release 0.1.0 wrote them, on scripted GPUs and from made-up imports.

Its last run was cut short by its budget, after M=3 and before M=5.
"""

import shutil
from pathlib import Path

import pytest

from tests.stand_in import Script, in_threads, installed
from tests.tables.samples import WIDE, contents, read
from tuner.devices import DEFAULT_TARGET, Card
from tuner.ops.gemm import Gemm
from tuner.search.journal import Journal, journal_path, read_history
from tuner.tables.lookup import Tables
from tuner.tabletools.sources import read_sources

STORED, RESULTS = Path(__file__).with_name("stored") / "0.1.0", Path("results")
TABLE = RESULTS / "gfx942_cu304/gemm.csv"

pytest_plugins = ["tests.own_cache"]


@pytest.fixture(autouse=True)
def _results(own_cache):
    shutil.copytree(STORED / "gfx942_cu304", TABLE.parent)
    journal_path(RESULTS).parent.mkdir()
    shutil.copy(STORED / "journal.sqlite", journal_path(RESULTS))


def filled(record):
    return {name: cell for name, cell in record.items() if cell}


def test_every_cell_is_read_and_each_row_has_its_origin():
    tables = read_sources([RESULTS]).tables
    for table in tables:
        for row, line in zip(table.rows, read(table.path), strict=True):
            assert filled(line).items() <= row.record().items()
            assert row.is_imported == (not line["driver"] and not line.get("predicted_us"))
    imported = [row.is_imported for table in tables for row in table.rows]
    assert (len(imported), sum(imported)) == (11, 4)


def test_lookup_serves_them_and_a_merge_into_them_changes_nothing(tune):
    choice = Tables(RESULTS, DEFAULT_TARGET).choose(Gemm(M=16, N=512, K=7168, dtype="int8"))
    assert (choice.tier, choice.candidate.kernel) == ("exact", WIDE)
    before = contents(RESULTS)
    assert tune("merge -o results", STORED).exit_code == 0
    assert contents(RESULTS) == before


def test_the_journal_gives_its_history_and_its_timings():
    history = read_history(RESULTS, 10)
    assert sorted(len(spread.times_us) for spread in history.spreads) == [1, 1, 8, 8]
    journal = Journal(RESULTS, "another command")
    races = journal.timed_shapes(Card(DEFAULT_TARGET, Script().driver, ""))
    assert sorted(len(journal.screened_times(race)) for race in races.values()) == [1, 1, 8, 8]


def test_its_unfinished_run_goes_on_and_the_other_rows_keep_their_cells(tune):
    before = list(map(filled, read(TABLE)))
    with installed(in_threads(Script())):
        done = tune("gemm --M 3,5 --N 64 --K 448 --dtype int8 --backend vendor")
    assert [line.split()[-1] for line in done.stdout.splitlines()[3:5]] == ["resumed", "added"]
    assert [filled(row) for row in read(TABLE) if row["M"] != "5"] == before
