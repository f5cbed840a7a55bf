"""Files that earlier versions wrote must still open. Fixtures are never regenerated: a new format adds its own.

Each fixture is of `relu(x @ [[1, -1], [2, -2], [3, -3]] + [0.5, 20])`, named `fixture` and built for baseline x86-64.
The tuned model also flips its rows twice, so that IREE has a dispatch of its own to tune, and its timings are made up.
The cuda model has a dynamic batch, and also returns `x` padded and `x` itself, so that it has every kind of command.
"""

import base64
import csv
import json
import shutil
import zlib
from pathlib import Path

import msgspec
import numpy as np
import pytest

import runner
import tank
from runner.builder import tuning_records
from runner.builder.tuning_records import TuningDatabase, TuningScope
from runner.core.options.table import Options
from runner.core.schedules import config_of, site_of
from runner.core.targets import cpu
from runner.perf.bench import saved
from runner.perf.profiler.analysis import Recording
from runner.perf.report import sheet
from runner.runtime import devices
from runner.runtime.artifact import ENTRY_POINT, PROGRAM, Artifact
from runner.runtime.binding import iree
from runner.runtime.cuda import commands
from runner.tuning.trial_log import TrialLog
from tank import bundle
from tank.documents import plain
from tank.store import Store
from tests.support import tankrun

X, EXPECTED = np.float32([[1, 2, 3], [4, 5, 6]]), [[14.5, 6], [32.5, 0]]
FORMATS = sorted(Path(__file__).with_name("fixtures").glob("format-*"))

SCOPE = TuningScope("Fixture CPU", "x86-64", 2, "162c8091ffc9327d")
DISPATCH = "main_dispatch_0_elementwise_broadcast_6_f32"
PROGRAM_CONFIG, KERNEL_CONFIG = {"flags": "O3", DISPATCH: "tile.first/2"}, {"fetches_results": 1, "steps_ahead": 8}

needs_x86 = pytest.mark.skipif(cpu.HOST_ARCHITECTURE != "x86_64", reason="the bundle is for x86-64")


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def stored(request):
    return shutil.copytree(request.param, "stored")


def read_json(name):
    return json.loads(Path("stored", name).read_text())


def assert_nothing_lost(original, decoded):
    """Asserts that `decoded` has all of `original`. Decoding silently drops a renamed field that has a default."""
    if isinstance(original, dict):
        assert original.keys() <= decoded.keys()
        for name, value in original.items():
            assert_nothing_lost(value, decoded[name])
    elif isinstance(original, list):
        for pair in zip(original, decoded, strict=True):
            assert_nothing_lost(*pair)
    else:
        assert decoded == original


def test_there_is_a_fixture_of_the_current_format():
    assert FORMATS[-1].name == f"format-{tank.documents.FORMAT}"


@needs_x86
@pytest.mark.parametrize("name", ["bundle", "tuned-bundle"])
def test_the_bundle_runs(stored, name):
    assert runner.load(f"stored/{name}")(X).tolist() == EXPECTED


def test_the_tank_is_whole_and_serves_its_name_and_its_portable_program(stored):
    audit = tank.Tank("stored/tank").verify()
    assert (audit.entries, audit.damaged) == (5, {})
    assert runner.compile("fixture", cache_dir="stored/tank")(X).tolist() == EXPECTED
    path, *_ = tank.download_model("fixture", local_tank_cache="stored/tank")
    assert runner.compile(path)(X).tolist() == EXPECTED


def test_the_remotes_signatures_hold(stored):
    result = tank.Tank(trusted_key="stored/signer.pub").pull("stored/remote")
    assert (len(result.entries), result.failures) == (5, ())
    assert runner.compile("fixture")(X).tolist() == EXPECTED


@pytest.mark.parametrize("name", ["bundle", "tuned-bundle", "cuda-bundle"])
def test_a_bundles_description_keeps_every_field(stored, name):
    description = Artifact.of(bundle.read(Path("stored", name))).description
    assert_nothing_lost(read_json(f"{name}/manifest.json")["metadata"], plain(description))


def test_the_tuned_bundle_has_its_sites_records_and_tile_overrides(stored):
    description = Artifact.of(bundle.read(Path("stored/tuned-bundle"))).description
    recipe, tuning = description.recipe, description.tuning
    configs = {item.site: dict(item.choice) for item in recipe.tuning}
    assert [configs[site] for site in description.sites] == [PROGRAM_CONFIG, KERNEL_CONFIG]
    assert (tuning.machine, tuning.records, tuning.is_from_files) == (SCOPE.machine, recipe.tuning, False)
    assert (recipe.steering, recipe.compiler_flags[-1]) == (((DISPATCH, "tile.first/2"),), "--iree-opt-level=O3")


def test_the_cuda_programs_commands_decode(stored):
    artifact = Artifact.of(bundle.read(Path("stored/cuda-bundle")))
    module = iree.VmModule.copy_buffer(devices.vm_instance(), artifact.path(PROGRAM).read_bytes())
    text = module.lookup_function(ENTRY_POINT).reflection[commands.ATTRIBUTE]
    decoded = commands.Commands.decode(text)
    assert_nothing_lost(json.loads(zlib.decompress(base64.b64decode(text))), json.loads(msgspec.json.encode(decoded)))
    assert artifact.description.target.name == "sm_90" and ".entry linear_0" in decoded.modules[0]
    assert [*map(type, decoded.commands)] == [commands.KernelLaunch, commands.Fill, commands.Copy, commands.Copy]
    numbers = decoded.numbers([(5, 3)])
    assert [[numbers[size] for size in result.shape] for result in decoded.results] == [[5, 2], [6, 3], [5, 3]]


def test_the_tuning_file_is_read_and_exported_to(stored):
    records = tuning_records.read(Path("stored/tuning.json"))
    assert [(r.scope, r.choice, r.gain) for r in records] == [(SCOPE, PROGRAM_CONFIG, 1.5), (SCOPE, KERNEL_CONFIG, 1.5)]
    options = Options(import_algo_file="stored/tuning.json", export_algo_file="stored/tuning.json")
    database, before = TuningDatabase(Store("empty"), options), read_json("tuning.json")
    assert [*database.best(SCOPE, [site_of(record.op) for record in records]).values()] == records
    database.add(new := SCOPE.record("another op", (), 1.0))
    database.export(SCOPE, [site_of(new.op)])
    assert read_json("tuning.json") == before | {"records": [*before["records"], msgspec.to_builtins(new)]}


def test_a_build_ignores_the_tuning_files_records_since_they_are_for_another_machine(stored):
    with pytest.warns(runner.RunnerWarning, match="2 of the 2 records .* x86-64 on Fixture CPU with 2 threads"):
        model = runner.compile("fixture", cache_dir="stored/tank", import_algo_file="stored/tuning.json")
    assert (model(X).tolist(), model.recipe.tuning) == (EXPECTED, ())


def test_the_tuned_tank_is_whole_and_has_its_records_and_trial_logs(stored):
    audit, store = tank.Tank("stored/tuned-tank").verify(), Store("stored/tuned-tank")
    assert (audit.entries, audit.damaged) == (11, {})
    records = tuning_records.read(Path("stored/tuning.json"))
    assert [*TuningDatabase(store, Options()).best(SCOPE, [site_of(r.op) for r in records]).values()] == records

    program, kernel = (TrialLog(store, SCOPE, record.op) for record in records)
    with_o3 = (("flags", "O3"),)
    assert program.gains == {config_of(PROGRAM_CONFIG): 1.5, ((DISPATCH, "tile.first/2"),): 1.25, with_o3: None}
    assert (program.outcomes[with_o3].kind, program.outcomes[with_o3].detail) == ("crash", "SIGSEGV")
    assert kernel.gains == {config_of(KERNEL_CONFIG): 1.5, (("fetches_results", 1),): 1.25, (("steps_ahead", 8),): 1.25}
    best = kernel.outcomes[config_of(KERNEL_CONFIG)]
    assert (best.kind, best.gain.low, best.gain.high) == ("timed", 1.375, 1.625)


def test_benchmark_results_keep_every_field_and_can_be_compared(stored, capfd):
    (benchmark,) = saved.read(Path("stored/bench.json")).benchmarks
    assert_nothing_lost(read_json("bench.json"), benchmark.to_json())
    assert [step.engine.name for step in benchmark.ablation] == ["none", "matmul", "epilogues"]

    status, result, _ = tankrun(capfd, "compare", "stored/bench.json", "stored/bench-several.json")
    timed, failed = result["cases"]
    assert (status, timed["name"]) == (1, "net.py:fixture (2x3, float32, static, cpu)")
    assert (timed["before_ms"], timed["after_ms"]) == pytest.approx((0.162339, 0.0901245), rel=1e-5)
    assert (failed["name"], failed["verdict"]) == ("missing.py", "failed")


def test_the_results_table_is_appended_to_with_its_old_rows_intact(stored):
    path = sheet.checked("stored/bench_results.csv")
    before, (benchmark,) = path.read_bytes(), saved.read(Path("stored/bench.json")).benchmarks
    sheet.append(path, benchmark)
    assert path.read_bytes().startswith(before)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert len(rows) == 12 and rows[7:] == rows[:5]  # The first five rows are of the same benchmark.


def test_an_analysed_profiler_window_is_shown(stored, capfd):
    status, summary, _ = tankrun(capfd, "profile", "stored/windows/analysed")
    assert_nothing_lost(read_json("windows/analysed/rank0/summary.json"), summary)
    (dispatch,) = summary["models"][0]["breakdown"]["dispatches"]
    assert (status, dispatch["name"], dispatch["flops"]) == (0, "linear_0", 24)


@needs_x86
def test_a_profiler_window_that_was_saved_unanalysed_is_analysed(stored, capfd):
    recording = read_json("windows/postponed/rank0/raw/window.json")
    assert_nothing_lost(recording, msgspec.convert(recording, Recording).to_json())
    status, summary, _ = tankrun(capfd, "profile", "stored/windows/postponed")
    (model,) = summary["models"]
    assert (status, summary["steps"], model["model"], model["calls"]) == (0, [1, 2], "fixture", 2)
    assert (model["inputs"], model["median_ms"]) == (["input: float32[2, 3]"], pytest.approx(0.04797))
