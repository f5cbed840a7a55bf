import json
from pathlib import Path

import pytest

from runner.builder import tuning_records
from runner.builder.tuning_records import TuningDatabase, TuningScope
from runner.codegen import tile_overrides
from runner.core.options.table import Options
from runner.core.schedules import site_of
from runner.errors import UsageError
from tank import Tank
from tank.store import Store

HERE = TuningScope("a processor", "x86-64-v3", 2, "0123")
RECORD = {"op": "a", **vars(HERE), "choice": {"tile": "6x4"}, "gain": 1.1}


def file_with(**changes):
    return json.dumps({"format": "tankrun-tuning", "version": 1, "records": [RECORD, RECORD | changes]})


def best(database):
    return {record.op: record.choice for record in database.best(HERE, map(site_of, "ab")).values()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "tankrun-tuning",\n "version": }', "line 2"),
        ('{"conv1": {"kname": "nv2spkConv", "kid": 4}}', "another tool's"),
        (file_with().replace('"version": 1', '"version": 2'), "its version is 2"),
        (file_with(gain="fast"), r"`\$.records\[1\].gain`"),
        (file_with(choice={"flags": "--iree-hal-dump-executable-files-to=/"}), r"`\$.records\[1\].choice"),
        (file_with(code="x"), "unknown field `code`"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_is_never_overwritten(text, message):
    Path("algo.json").write_text(text)
    for flag in ("import_algo_file", "export_algo_file", "model_config_path"):
        with pytest.raises(UsageError, match=f"algo.json is not a tuning file.*{message}"):
            TuningDatabase(Store("cache"), Options(**{flag: "algo.json"}))
    assert Path("algo.json").read_text() == text


def test_two_machines_records_are_merged_by_a_remote_and_by_a_file():
    results = {"one": [("a", 1, 1.3), ("b", 1, 1.1)], "two": [("a", 2, 1.2), ("b", 2, 1.4)]}
    for machine, records in results.items():
        database = TuningDatabase(Store(machine), Options(import_algo_file="algo.json", export_algo_file="algo.json"))
        for op, setting, gain in records:
            database.add(HERE.record(op, (("rounds", setting),), gain))
        database.export(HERE, map(site_of, "ab"))
        Tank(machine).keygen(f"{machine}.key")
        Tank(machine, signing_key=f"{machine}.key").push("remote")
    Tank("three", "remote", trust_remote=True).pull()
    assert best(TuningDatabase(Store("three"), Options())) == {"a": {"rounds": 1}, "b": {"rounds": 2}}
    assert {record.op for record in tuning_records.read(Path("algo.json"))} == {"a", "b"}


def test_a_tile_override_changes_one_tile_of_one_dispatch():
    module = "func.func @one() {distribution = [0, 64, 32]}\nfunc.func @two() {distribution = [0, 64, 32]}"
    overridden = tile_overrides.apply(
        module, [("one", "tile.first/4"), ("two", "tile.last*2"), ("gone", "tile.last/2")]
    )
    assert overridden == module.replace("[0, 64, 32]", "[0, 16, 32]", 1).replace("[0, 64, 32]", "[0, 64, 64]")
