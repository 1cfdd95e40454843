"""Shortcuts with which tests put rows into a results folder and look at it."""

from pathlib import Path

from tuner.aiter.consumer import Aiter
from tuner.consumers.dispatch import Dispatch
from tuner.devices import DEFAULT_TARGET
from tuner.grouping import grouped
from tuner.kernels.space import Space
from tuner.tables import policy
from tuner.tables.answer import first_usable
from tuner.tables.file import TableFile
from tuner.tables.layout import DISPATCH, TableId
from tuner.tables.store import Tables

FOR_AITER = Aiter(None).narrowed(Space())


def put_rows(results, *rows, name=DISPATCH):
    """Makes these the rows of their shapes, whatever the table held."""
    tables = Tables(Path(results))
    by_table = grouped(rows, lambda row: TableId(row.device_key, row.problem.op, name))
    for table, new in by_table.items():
        with tables.locked([table]):
            held = grouped(tables.rows(table), lambda row: row.identity)
            settled = {
                row.identity: policy.Settled(policy.with_notes(row, held.get(row.identity, [])))
                for row in new
            }
            tables.save(table, settled, tables.rows(table))


def read_table(path, op, name=DISPATCH):
    """Returns every row of one file. A bad line fails the test."""

    def fail(fault):
        raise fault

    return TableFile(Path(path), op, name, fail).rows()


def table_path(results, device_key, op, name=DISPATCH):
    return TableId(device_key, op, name).path(Path(results))


def choices(problem, results="results", device=DEFAULT_TARGET, deterministic=False):
    tables = results if isinstance(results, Tables) else Tables(Path(results))
    return Dispatch(deterministic).choices(tables, problem, device)


def choose(*arguments, **options):
    """Returns the answer on which dispatch would run the problem."""
    return first_usable(choices(*arguments, **options))[0]
