import csv
import json
import re
import shutil
import sqlite3
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.shapes.support import BLOCK_KERNEL, add_raced, add_row, aiter, block
from tests.shapes.test_model import config
from tests.stand_in import Script, in_threads, installed
from tests.tables.access import put_rows, read_table, table_path
from tuner.devices import CARDS
from tuner.kernels.candidate import Candidate
from tuner.ops.gemm import Gemm
from tuner.search.journal import journal_path
from tuner.tables.layout import DISPATCH
from tuner.tables.row import Row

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
    put_rows(RESULTS, replace(row, cells=row.cells | {"kernelName": HOSTILE}))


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


def drawn(path):
    flags = [
        *("--headless", "--no-sandbox", "--disable-gpu", "--user-data-dir=profile"),
        *("--disable-background-networking", "--disable-component-update", "--no-first-run"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", "--dump-dom"),
    ]
    command = [CHROMIUM, *flags, Path(path).absolute().as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    # A script error, or a request that the page's policy refused.
    assert "CONSOLE" not in done.stderr
    return Page(done.stdout)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_draws_offline_and_shows_a_hostile_name_as_text(tune, tuned):
    rename_a_kernel()
    with sqlite3.connect(journal_path(RESULTS)) as journal:
        journal.execute("UPDATE shapes SET row = json_set(row, '$.kernelName', ?)", [HOSTILE])
        journal.execute("UPDATE trials SET kernel = ?", [HOSTILE])
    assert tune("report --since earlier -o report.html").exit_code == 0
    page = drawn("report.html")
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


@pytest.fixture
def model(tune, own_cache):
    """A small model, tuned at two token counts. The default took a quarter longer."""
    config()
    with installed(in_threads(Script(cards=("mi300x",)))):
        assert tune("run model --tokens 16,4096 --backend vendor --dtype int8").exit_code == 0
    rows = read_table(table_path(RESULTS, CARDS["mi300x"].key, "gemm"), "gemm")
    times = ((row, 50 + 3 * row.problem.roofline_us(CARDS["mi300x"])) for row in rows)
    raced = (row.with_cells({"us": str(us), "baseline_us": str(1.25 * us)}) for row, us in times)
    put_rows(RESULTS, *raced)


def test_a_report_opens_with_the_saving_of_the_models_that_were_tuned(tune, model):
    report = json.loads(tune("report --json").stdout)
    (saving,) = report["models"]
    assert (saving["model"], saving["against"]) == ("model tp1 int8", "the default")
    assert saving["prefill_saving"] == pytest.approx(0.2)
    rooms = [shape["room_share"] for shape in report["shapes"]]
    assert rooms == sorted(rooms, reverse=True)
    assert {shape["layer"] for shape in report["shapes"]} >= {"qkv", "down", "lm_head"}
    assert tune("report").stdout.split("###")[1].startswith(" Saving for each model")


def test_a_nightly_config_names_the_models_and_the_folder(tune, model):
    shutil.rmtree(RESULTS / ".tune")
    RESULTS.rename("tables")
    entry = 'name = "model"\ndtype = "int8"\ntokens = "16,4096"'
    Path("nightly.toml").write_text(f'results = "tables"\n[[models]]\n{entry}\n')
    (saving,) = json.loads(tune("report nightly.toml --json").stdout)["models"]
    assert saving["model"] == "model tp1 int8"
    assert saving["prefill_saving"] == pytest.approx(0.2)

    Path("nightly.toml").write_text(Path("nightly.toml").read_text() + 'targets = ["mi355x"]')
    assert json.loads(tune("report nightly.toml --json").stdout)["models"] == []


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_picture_has_a_dot_for_each_timed_tile_and_the_filter_finds_a_winner(tune, own_cache):
    with installed(in_threads(Script())):
        flags = "--M 64,256 --N 512 --K 512 --dtype int8 --backend ck --trials trials.csv --json"
        shapes = json.loads(tune(f"gemm {flags}").stdout)
    tune("report -o report.html")
    typing = "const box = document.querySelector('input'); box.value = 'M=256 a8w8'; box.oninput();"
    Path("report.html").write_text(f"{Path('report.html').read_text()}<script>{typing}</script>")
    page = drawn("report.html")
    assert [tag for tag, found in page.elements if "hidden" in found] == ["tr"]
    winner = shapes[1]["row"]["kernelName"]
    assert any(winner in text for kind, text in page.texts if kind == "kernel")

    views = json.loads(re.search(r'id="views">(.*?)</script>', Path("report.html").read_text())[1])
    view = next(view for view in views["tiles"] if "M=256" in view["label"])
    (dots,), axes = view["data"], view["layout"]
    drawn_tiles = {
        text.split()[1].partition("<")[0]: (
            axes["yaxis"]["ticktext"][round(y)],
            axes["xaxis"]["ticktext"][round(x)],
        )
        for text, x, y in zip(dots["text"], dots["x"], dots["y"], strict=True)
    }
    trials = csv.DictReader(Path("trials.csv").read_text().splitlines())
    timed = (trial for trial in trials if trial["M"] == "256" and trial["backend"] == "ck")
    assert drawn_tiles == {t["kernelName"]: (t["MPerBlock"], t["NPerBlock"]) for t in timed}


def test_a_checkout_needs_its_models_named(tune, model):
    shutil.rmtree(RESULTS / ".tune")
    report = json.loads(tune("report --json").stdout)
    assert (report["models"], len(report["shapes"])) == ([], 9)
    report = json.loads(tune("report model llama-70b --dtype int8 --tokens 16 --json").stdout)
    assert [(m["model"], round(m["decoding_saving"], 6)) for m in report["models"]] == [
        ("model tp1 int8", 0.2)
    ]


def test_without_a_model_a_slow_row_comes_before_a_tiny_one(tune):
    for n, us in ((16, "6"), (4096, "900"), (8192, "20")):
        add_row(Gemm(M=16, N=n, K=4096, dtype="int8"), us=us)
    assert [s["us"] for s in json.loads(tune("report --json").stdout)["shapes"]] == [900, 20, 6]


def test_each_consumers_table_counts_in_a_report_and_a_diff(tune):
    def tune_both(us):
        for n, kind in ((512, DISPATCH), (512, "aiter"), (1024, "aiter")):
            add_row(Gemm(M=16, N=n, K=4096, dtype="int8"), kind=kind, us=us)

    tune_both("10")
    shutil.copytree(RESULTS, "earlier")
    tune_both("20")
    report = json.loads(tune("report --json --since earlier").stdout)
    assert {table["GPU"]: table["measured rows"] for table in report["tables"]} == {
        "MI300X (gfx942_cu304)": 1,
        "MI300X (gfx942_cu304), aiter table": 2,
    }
    assert [section["slower"] for section in report["changes"]] == [1, 2]


def test_a_report_has_every_card_of_every_folder(tune):
    for folder, cards in (("a", ("MI300X", "MI325X")), ("b", ("MI308X",))):
        devices = (CARDS[card.lower()] for card in cards)
        shape, kernel = Gemm(M=16, N=512, K=4096, dtype="int8"), Candidate("vendor", "torch")
        put_rows(folder, *(Row.of(d, shape, kernel, us="20", card=d.card) for d in devices))
    report = json.loads(tune("report --json --results a --results b").stdout)
    assert [table["GPU"].split()[0] for table in report["tables"]] == ["MI300X", "MI325X", "MI308X"]


def test_rows_that_aiter_ships_at_other_token_counts_do_not_dilute_a_saving(tune):
    add_raced(block(64), BLOCK_KERNEL, us="10", baseline_us="20")
    command = f"report deepseek-v3 --tp 8 --json --aiter {aiter([1024, 4096])}"
    assert {shape["tokens"] for shape in json.loads(tune(command).stdout)["shapes"]} == {64}


def test_a_damaged_record_of_a_model_is_named(tune, model):
    (path,) = RESULTS.glob(".tune/models/*.json")
    path.write_text('{"name": "x", "options": 3}')
    assert "is damaged" in tune("report").stderr


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_a_click_on_a_heading_sorts_the_shapes(tune, model):
    tune("report -o report.html")
    click = "document.querySelectorAll('#shapes th')[8].click();"
    twice = f"<script>{2 * click}</script>"
    Path("report.html").write_text(Path("report.html").read_text() + twice)
    page = drawn("report.html")
    times = [float(text) for kind, text in page.texts if kind == "tuned_us number" and text.strip()]
    assert len(times) > 8 and times == sorted(times, reverse=True)
    assert next(found["id"] for tag, found in page.elements if tag == "section") == "savings"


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
