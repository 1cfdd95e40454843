import json
import shutil
import sqlite3
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.stand_in import Script, in_threads, installed
from tuner.devices import CARDS
from tuner.search.journal import journal_path
from tuner.tables.store import Kind, put_rows, read_table, table_path

RESULTS = Path("results")
HOSTILE = '</script><img src=x onerror="document.title=1"><b>k</b>&amp;|[a](b)'
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)

pytest_plugins = ["tests.own_cache"]


@pytest.fixture
def tuned(tune, own_cache):
    """Two GPU models, tuned twice; the second time, they were a fifth slower."""
    for settings in ({}, {"driver": "newer", "scale": 1.2}):
        if RESULTS.exists():
            shutil.copytree(RESULTS, "earlier")
        with installed(in_threads(Script(cards=("mi300x", "mi355x"), **settings))):
            tune("gemm --M 1,17,4097 --N 512 --K 512 --dtype int8 --backend vendor")


def rename_a_kernel():
    row = read_table(table_path(RESULTS, CARDS["mi300x"].key, "gemm"), "gemm")[0]
    put_rows(RESULTS, Kind.MEASURED, replace(row, cells=row.cells | {"kernelName": HOSTILE}))


class Page(HTMLParser):
    """The elements of a page, and its visible texts by the class of their element."""

    def __init__(self, markup):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.elements and self.elements[-1][0] not in ("script", "style"):
            self.texts.append((self.elements[-1][1].get("class"), text))

    def count(self, class_name):
        return sum(class_name in (found.get("class") or "").split() for _, found in self.elements)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_draws_offline_and_shows_a_hostile_name_as_text(tune, tuned):
    rename_a_kernel()
    with sqlite3.connect(journal_path(RESULTS)) as journal:
        journal.execute("UPDATE shapes SET row = json_set(row, '$.kernelName', ?)", [HOSTILE])
    assert tune("report --since earlier -o report.html").exit_code == 0
    flags = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--user-data-dir=profile"),
        *("--disable-background-networking", "--disable-component-update", "--no-first-run"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--dump-dom"),
    ]
    command = [CHROMIUM, *flags, Path("report.html").absolute().as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    page = Page(done.stdout)
    assert (
        "CONSOLE" not in done.stderr
    )  # a script error, or a request that the page's policy refused
    assert page.count("js-plotly-plot") == 4
    assert page.count("point") == 3 + 3 + 1 + 6
    assert ("new_kernel", f"vendor {HOSTILE}") in page.texts
    assert any(kind == "gtitle" and HOSTILE in text for kind, text in page.texts)
    assert not [
        tag for tag, found in page.elements if tag in ("img", "b", "link") or "src" in found
    ]


def test_changes_come_from_the_journal_or_from_earlier_tables(tune, tuned):
    before = journal_path(RESULTS).read_bytes()
    for flags in ("", "--since earlier"):
        report = json.loads(tune(f"report --json {flags}").stdout)
        assert [section["slower"] for section in report["changes"]] == [3, 3]
        assert [table["measured rows"] for table in report["tables"]] == [3, 3]
    assert journal_path(RESULTS).read_bytes() == before


def test_markdown_keeps_a_hostile_name_inside_its_cell(tune, tuned):
    rename_a_kernel()
    tune("report --since earlier -o summary.md")
    assert r"\</script\>\<img" in (text := Path("summary.md").read_text())
    assert r"\&amp;\|\[a\](b) |" in text


def test_predictions_are_counted_apart_and_never_plotted(tune, own_cache):
    with installed(in_threads(Script(cards=()))):
        tune("gemm --M 16 --N 512 --K 512 --dtype int8 --backend vendor")
    (table,) = json.loads(tune("report --json -o report.html").stdout)["tables"]
    assert (table["measured rows"], table["predicted, never timed"]) == (0, 1)
    assert Page(Path("report.html").read_text()).count("chart") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--results absent", "'absent' is not a folder"),
        ("--results .", "holds no CSV file"),
        ("-o results/gemm.csv", "ends in .html or .md"),
    ],
)
def test_bad_input_is_refused(tune, flags, message):
    done = tune(f"report {flags}")
    assert (done.exit_code, message in done.stderr) == (2, True)
