"""One folder and one `apply.sh` for a server, which leave it no worse off than it was."""

import os
from pathlib import Path

import pytest

from tests import cpu_aiter, judge
from tests.aiter.support import RESULTS, run, shell, solution, source
from tests.servers.walk import LIBRARIES, Walk, asked_series, line_of, scripted_gpu
from tests.tables.samples import ours, read, write
from tuner.aiter import formats
from tuner.aiter.backend.base import RIVAL

pytest_plugins = ["tests.own_cache"]
pytestmark = pytest.mark.usefixtures("own_cache")

RAY = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"


@pytest.fixture
def site():
    return cpu_aiter.copy("site")


def tuned(number=7):
    """Writes one winning row for AITER, and one for TunableOp."""
    row = solution(number, baseline=str(RIVAL), baseline_us=20)
    del row["aiter_us"]
    write(f"{RESULTS}/gemm.aiter.csv", row)
    torch = ours(dtype="bf16", backend="vendor", kernelName="torch", libraries=LIBRARIES)
    write(f"{RESULTS}/gemm.tunableop.csv", torch)


def applied(tune, site, server, **variables):
    assert tune(f"export --to {server} --aiter", site).exit_code == 0
    return source("export/apply.sh", shell(site) | variables)


@pytest.mark.parametrize(
    ("server", "switch"), [("vllm", "VLLM_ROCM_USE_AITER"), ("sglang", "SGLANG_USE_AITER")]
)
def test_one_script_applies_every_consumer_and_turns_aiter_on(tune, site, server, switch):
    tuned()
    environment = applied(tune, site, server)
    assert environment[switch] == "1"
    assert read(environment[formats.BF16.variable])[0]["solidx"] == "7"
    assert Path(environment["PYTORCH_TUNABLEOP_FILENAME"]).with_stem("tunableop_results0").exists()
    assert f"turned AITER on with {switch}=1" in run("source export/apply.sh", shell(site)).stderr
    assert source("export/undo.sh", environment) == source("/dev/null", shell(site))


def test_users_own_switch_stays_and_is_named(tune, site):
    tuned()
    assert applied(tune, site, "vllm", VLLM_ROCM_USE_AITER="0")["VLLM_ROCM_USE_AITER"] == "0"
    said = run("source export/apply.sh", shell(site) | {"VLLM_ROCM_USE_AITER": "0"}).stderr
    assert "this export is for a server with AITER on" in said


def test_export_for_a_server_without_aiter_has_none_of_its_rows(tune, site, monkeypatch):
    tuned()
    monkeypatch.setenv("SGLANG_USE_AITER", "0")
    environment = applied(tune, site, "sglang")
    assert environment["SGLANG_USE_AITER"] == "0"
    assert formats.BF16.variable not in environment
    assert environment["PYTORCH_TUNABLEOP_ENABLED"] == "1"


def test_vllm_gets_a_compile_cache_for_each_set_of_tables(tune, site):
    def cache_with(number):
        tuned(number)
        return applied(tune, site, "vllm", VLLM_CACHE_ROOT="/caches")["VLLM_CACHE_ROOT"]

    first, second, first_again = map(cache_with, (7, 8, 7))
    assert first == first_again != second
    assert Path(first).parent == Path("/caches")


def test_vllm_passes_our_variables_on_to_rays_workers(tune, site):
    tuned()
    before = shell(site) | {RAY: "MY_"}
    environment = applied(tune, site, "vllm", **before)
    prefixes = ("VLLM_", *environment[RAY].split(","))
    ours = {name for name in environment.keys() - before.keys() if not name.startswith("TUNE_")}
    assert "MY_" in prefixes
    assert {name for name in ours if not name.startswith(prefixes)} == set()


def test_rows_for_aiter_need_an_aiter_or_a_server_without_it(tune):
    tuned()
    done = tune("export --to vllm")
    assert done.exit_code == 2
    assert "set VLLM_ROCM_USE_AITER=0" in done.stderr


@pytest.mark.slow
def test_sglang_keeps_its_own_rows_beside_ours(tmp_path):
    """The table that SGLang makes without an export must be ours, less our rows."""
    walk, llama = Walk("sglang", "mi355x", tmp_path, aiter=True), judge.DEPLOYMENTS["llama-bf16"]
    judge.run("sglang", "mi355x", [llama], tmp_path, aiter=True, sizes=(1,))
    theirs = read(next(tmp_path.glob("sglang_aiter_intree_*/bf16.*.csv")))
    assert walk.tune(llama, "--tokens", "3000").exit_code == 0
    walk.export()
    environment = judge.environment("sglang", "mi355x", tmp_path, aiter=True)
    # SGLang's rows for hipBLASLt depend on the ROCm that the judge's torch pretends to have.
    (torch := tmp_path / "site/torch").mkdir()
    (torch / "__init__.py").touch()
    (torch / "version.py").write_text("hip = '7.2.0'\n")
    environment["PYTHONPATH"] += os.pathsep + str(tmp_path / "site")
    merged = read(source(tmp_path / "export/apply.sh", environment)[formats.BF16.variable])

    def kernels(rows):
        kept = (row for row in rows if row["M"] != "3000")
        return {(r["gfx"], r["M"], r["N"], r["K"], r["bias"], r["kernelName"]) for r in kept}

    shipped = [row for path in cpu_aiter.install().table_files(formats.BF16) for row in read(path)]
    assert {kernel[1:] for kernel in kernels(theirs)} - {
        k[1:] for k in kernels({"gfx": ""} | r for r in shipped)
    }
    assert kernels(merged) == kernels(theirs)
    assert any(row["M"] == "3000" for row in merged)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("server", "name", "aiter"),
    [
        ("vllm", "llama-per-tensor", False),
        ("sglang", "llama-per-tensor", False),
        ("vllm", "llama-per-channel", True),
        ("sglang", "mixtral", True),
    ],
)
def test_server_asks_for_all_that_was_exported_and_coverage_agrees(tmp_path, server, name, aiter):
    walk, deployment = Walk(server, "mi300x", tmp_path, aiter), judge.DEPLOYMENTS[name]
    judge.environment(server, "mi300x", tmp_path, aiter=aiter)  # It skips without the AITER.
    assert walk.tune(deployment).exit_code == 0
    walk.export()
    # Without AITER, SGLang 1.0.1 itself fails on this checkpoint from 2 to 16 tokens.
    [calls] = walk.serve([deployment], sizes=(1, 24, 272))
    assert walk.exported_series() == asked_series(calls)
    assert bool(walk.exported_series()) == aiter
    lines = walk.tunableop_lines()
    called = {line_of(call, size) for call in calls for size in call.sizes} - {None}
    assert called <= lines
    assert {(n, k, stride) for n, _, k, stride in lines} == {(n, k, s) for n, _, k, s in called}
    assert walk.disagreements(deployment, calls) == []
    assert walk.coverage(deployment)["missing"] == []


def test_night_for_a_server_tunes_its_routes_and_ends_in_its_export(tune):
    model = '[[models]]\nname = "llama-8b"\ndp = 2\ntokens = [1, 64]\n'
    Path("nightly.toml").write_text(
        f'for = "vllm"\nresults = "results"\nexport = "export"\n{model}'
    )
    with scripted_gpu("mi300x"):
        first, second = tune("nightly nightly.toml"), tune("nightly nightly.toml")
    assert (first.exit_code, second.exit_code) == (0, 0)
    assert [path.name for path in Path(RESULTS).glob("*.csv")] == ["gemm.tunableop.csv"]
    assert {row["M"] for row in read(f"{RESULTS}/gemm.tunableop.csv")} == {"64"}
    assert source("export/apply.sh", dict(os.environ))["PYTORCH_TUNABLEOP_ENABLED"] == "1"
    assert "unchanged; 5 exported" in second.stdout
