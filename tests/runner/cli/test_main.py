import json
import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.cli.main import COMMANDS, main, parse
from runner.core.options.table import FLAGS
from tests.support import TANKRUN, stored_files, tankrun

MODEL = """
import torch
print("chatter on import")

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        torch.nn.init.ones_(self.weight)
        torch.nn.init.zeros_(self.bias)
"""
NET = ("--model", "net.py", "--input-shape", "4x3")


@pytest.fixture(autouse=True)
def model_file(cache):
    Path("net.py").write_text(MODEL)


def test_compile_then_run_then_bench_a_bundle(capfd):
    status, result, _ = tankrun(capfd, "compile", *NET, "-o", "net.tankrun")
    assert (status, result["schema_version"], result["verified"], result["cache"]) == (0, 1, True, "miss")
    assert tankrun(capfd, "run", "net.py", "--input_shape=4,3")[1]["cache"] == "hit"

    np.save("x.npy", np.arange(12).reshape(4, 3))
    assert tankrun(capfd, "run", "net.tankrun", "--inputs", "x.npy", "--save-outputs", "y.npy")[0] == 0
    assert np.load("y.npy")[:, 0].tolist() == [3, 12, 21, 30]

    status, result, _ = tankrun(capfd, "bench", "net.tankrun", "--num_iterations", "3", "--threads", "2")
    assert (status, result["threads"], [row["timing"]["iterations"] for row in result["engines"]]) == (0, 2, [3])


def test_a_file_and_a_cache_are_named_by_flags(capfd, cache):
    _, result, _ = tankrun(capfd, "compile", "--model", "net.py", "--input-shape", "4x3", "--cache-dir", "own")
    assert result["outputs"][0]["shape"] == [4, 2] and stored_files(Path("own")) and not stored_files(cache)


def test_text_goes_to_standard_output_and_json_to_its_file(capfd):
    assert main(["bench", *NET, "--num_iterations", "3", "--json", "out/result.json"]) == 0
    out, err = capfd.readouterr()
    assert [line.split()[0] for line in out.split("\n\n")[1].splitlines()] == ["engine", "tankrun", "eager"]
    assert "chatter" in err
    assert json.loads(Path("out/result.json").read_text())["engines"][0]["timing"]["median_ms"] > 0


def test_unverified_is_null_with_a_reason(capfd):
    _, result, _ = tankrun(capfd, "compile", *NET, "--no-verify")
    assert (result["verified"], result["reason"]) == (None, "verification was turned off")


def test_a_wrong_answer_and_failed_work_exit_with_1(capfd, wrong_linear_kernel):
    status, result, _ = tankrun(capfd, "bench", *NET, "--no-verify", "--num_iterations", "3")
    assert (status, result["verified"], len(result["engines"])) == (1, False, 2)
    status, result, _ = tankrun(capfd, "compile", *NET, "--compile-timeout", "0.01", "--dtype", "half")
    assert (status, "time limit" in result["error"]) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compil"], "Did you mean compile?"),
        (["compile"], "Name a model"),
        (["compile", *NET, "--devcie", "cpu"], "Did you mean --device"),
        (["compile", *NET, "--no-verfy"], "Did you mean --no_verify"),
        (["compile", *NET, "--thread=2"], "Did you mean --threads"),
        (["compile", *NET, "--precision", "int8"], "Did you mean --dtype"),
        (["compile", *NET, "--fp16"], "Did you mean --dtype"),
        (["compile", "a", "b"], "one argument too many"),
        (["compile", *NET, "--device", "tpu"], "--device, from the command line, must be"),
        (["compile", *NET, "--kernel-type", "int32"], "cannot be int32"),
        (["compile", "./nowhere"], "neither a folder nor a hub id"),
        (["compile", "nowhere.py"], "no file 'nowhere.py'"),
        (["compile", "--module", "nowhere"], "No module named 'nowhere'"),
        (["compile", "net.py", "--input-shape", "4,5"], "fails in PyTorch"),
        (["compile", "net.py", "--input-shape", "4,3:int64"], "fails in PyTorch"),
        (["compile", *NET, "--cache-dir", "net.py/cache"], "--local_tank_cache"),
        (["run", "nowhere.tankrun"], "not a bundle"),
        (["run", *NET, "--save-outputs", "out.txt"], "must end in"),
    ],
)
def test_bad_input_exits_with_2_in_a_few_lines(arguments, message, capfd, cache):
    status, _, err = tankrun(capfd, *arguments)
    error = err[err.index("tankrun: error:") :]
    assert status == 2
    assert message in error
    assert len(error.splitlines()) <= 3
    assert not stored_files(cache)


def test_debug_shows_the_traceback():
    with pytest.raises(Exception, match="Name a model"):
        main(["compile", "--debug"])


def test_a_flag_that_cannot_apply_is_a_warning(capfd):
    status, _, err = tankrun(capfd, "doctor", "--vulkan_debug_utils", "--num_iterations", "3")
    assert status == 0
    assert "--vulkan_debug_utils has no effect" in err
    assert "--num_iterations has no effect" in err


def test_doctor_reports_what_is_wrong(capfd):
    status, result, _ = tankrun(capfd, "doctor")
    assert (status, result["problems"], result["versions"]["iree-base-runtime"]) == (0, {}, "3.14.0")
    status, result, _ = tankrun(capfd, "doctor", "--cache-dir", "net.py/cache")
    assert (status, list(result["problems"])) == (1, ["cache"])


def test_help_is_short_with_an_example_that_parses_and_the_whole_has_every_flag(capfd):
    def shown(command, flag):
        with pytest.raises(SystemExit, match="0"):
            main([*command.split(), flag])
        return capfd.readouterr().out

    for name, command in COMMANDS.items():
        assert command.example in (short := shown(name, "--help")) and len(short.splitlines()) < 55
        assert parse(shlex.split(command.example, comments=True)[1:])[0] is command
    whole = "".join(shown(name, "--help-all") for name in COMMANDS)
    assert [name for name in FLAGS if f"--{name}" not in whole] == []


@pytest.mark.parametrize(("mode", "verified"), [("compile", True), ("disabled", None)])
def test_run_and_bench_take_the_other_modes(capfd, compiles, mode, verified):
    status, result, _ = tankrun(capfd, "run", *NET, "--compile_export_mode", mode, "--save-outputs", "y.npy")
    assert (status, result["verified"], len(compiles), np.load("y.npy").shape) == (
        0,
        verified,
        mode == "compile",
        (4, 2),
    )
    status, result, err = tankrun(capfd, "bench", *NET, "--compile_export_mode", mode, "--num_iterations", 1)
    assert status == 0, err
    assert [row["name"] for row in result["engines"]] == ["tankrun", "eager"][mode == "disabled" :]
    assert "makes none ahead of time" in tankrun(capfd, "compile", *NET, "--compile_export_mode", mode)[2]


@pytest.mark.thorough
def test_awkward_paths_and_a_users_own_runner_and_tank(tmp_path):
    (folder := tmp_path / "my dir (é)").mkdir()
    (folder / "runner.py").write_text(MODEL)
    (folder / "tank.py").write_text("raise SystemExit('imported the wrong tank')")
    variables = os.environ | {"TMPDIR": str(folder), "TANKRUN_CACHE": str(folder / "cache")}
    command = [TANKRUN, "compile", "runner.py", "--input-shape", "4 3", "-o", "out (1)", "--json", "-"]
    assert json.loads(subprocess.check_output(command, cwd=folder, env=variables))["verified"]


def test_check_reports_what_the_function_does_and_exits_with_1_on_a_mismatch(capfd, request):
    status, result, _ = tankrun(capfd, "check", *NET)
    assert (status, result["verified"], result["fault"], len(result["checks"])) == (0, True, None, 5)

    request.getfixturevalue("wrong_linear_kernel")
    status, result, _ = tankrun(capfd, "check", *NET, "--reproducer-dir", "faults")
    assert (status, result["verified"], result["fault"]["culprit"]["op"]) == (1, False, "aten.linear.default")
    assert result == runner.check("net.py", input_shape="4x3", reproducer_dir="faults").to_json()

    assert main(["check", *NET, "--reproducer-dir", "faults"]) == 1
    out = capfd.readouterr().out
    assert "WRONG" in out and f"Reproducer: {Path('faults/linear').absolute()}" in out
    assert tankrun(capfd, "check", *NET, "--no-verify")[0] == 2
