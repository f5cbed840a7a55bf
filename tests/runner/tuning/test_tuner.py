import json
from pathlib import Path

import pytest
import torch
from torch import nn

import runner
import tank
from runner.api.autotuning import tune_model
from runner.cli.tune import as_text
from runner.frontend.arguments import Arguments
from runner.parser import options_from_keywords
from runner.runtime.model import CompiledModel
from tests.support import Lambda, assert_close, tankrun, thorough

AMPLE_S = 3600


def configs(model):
    return [dict(tuned.choice) for tuned in model.recipe.tuning]


def tune_with_result(model, x, dynamic_shapes=None, **settings):
    return tune_model(model, Arguments((x,), dynamic_shapes=dynamic_shapes), options_from_keywords(settings), AMPLE_S)


def test_a_winner_serves_later_builds_other_models_and_other_machines(norm, fake_timer, compiles):
    fake_timer.gain = lambda settings, is_end_to_end: {1: 0.9, 3: 1.2}[settings["rounds"]]
    tuned = runner.tune(*norm, budget=AMPLE_S, threads=2, export_algo_file="algo.json")
    assert (configs(tuned), tuned.verification.verified) == ([{"rounds": 3}], True)
    assert fake_timer.log[-1] == ({"rounds": 3}, True)
    assert_close(tuned(norm[1]), norm[0](norm[1]).detach())

    tank.Tank().keygen()
    tank.Tank().push("remote")
    compiles.clear()
    assert configs(runner.compile(*norm, threads=2, tuning_level=1)) == [{"rounds": 3}]
    assert configs(runner.compile(*norm, threads=2, disable_inductor_tuning_flags=True)) == []
    assert configs(runner.compile(*norm, threads=1)) == []
    second = {"cache_dir": "second", "threads": 2, "tank_url": "remote", "trust_remote": True}
    pulled = runner.compile(*norm, **second)
    assert (pulled.cache, configs(pulled), compiles) == ("remote", [{"rounds": 3}], [])

    other = Lambda(lambda m, x: m.norm(x).relu(), norm=norm[0])
    assert configs(runner.compile(other, norm[1], verify=False, **second)) == [{"rounds": 3}]
    third = {"cache_dir": "third", "threads": 2, "verify": False}
    assert configs(runner.compile(other, norm[1], import_algo_file="algo.json", **third)) == [{"rounds": 3}]
    assert configs(runner.compile(other, norm[1], model_config_path=".", **third)) == [{"rounds": 3}]
    assert configs(runner.compile(other, norm[1], **third)) == []
    with pytest.warns(runner.RunnerWarning, match=r"2 of the 2 records in algo.json are ignored.* with 2 threads"):
        assert configs(runner.compile(*norm, threads=1, import_algo_file="algo.json")) == []
    Path("algo.json").write_text(json.dumps(json.loads(Path("algo.json").read_text())).replace('s": 3', 's": 99'))
    with pytest.warns(runner.RunnerWarning, match="no such config: rounds 99"):
        assert configs(runner.compile(other, norm[1], import_algo_file="algo.json", **third)) == []


def test_an_interrupted_search_resumes_and_an_end_to_end_tie_keeps_the_default(norm, fake_timer):
    def interrupted(settings, is_end_to_end):
        if fake_timer.log:
            raise KeyboardInterrupt
        return 0.8

    fake_timer.gain = interrupted
    with pytest.raises(KeyboardInterrupt):
        runner.compile(*norm, threads=2, tuning_level=1)
    fake_timer.gain = lambda settings, is_end_to_end: 1.01 if is_end_to_end else 1.5
    model, result = tune_with_result(*norm, threads=2)
    (first, _), *later = fake_timer.log
    assert [(settings == first, is_end_to_end) for settings, is_end_to_end in later] == [(False, False)] * 2 + [
        (False, True)
    ]
    assert (configs(model), result.is_tuned, result.sites[0].tried_before) == ([], False, 1)


def test_a_budget_with_no_room_for_a_trial_says_so_and_leaves_the_model_to_be_searched(norm, fake_timer):
    with pytest.warns(runner.RunnerWarning, match=r"No config was tried, because 1 s is too short(.|\n)*--budget"):
        runner.tune(*norm, budget=1, threads=2)
    _, result = tune_model(norm[0], Arguments(norm[1:]), options_from_keywords({"threads": 2}), 1)
    assert "No config was tried" in as_text(result) and "faster" not in as_text(result)
    assert result.least_budget_s > 1
    assert not [entry for entry in tank.Tank().ls().entries if entry.kind == "tuning"]


def test_quick_select_forgoes_the_search_that_a_variable_asks_for(monkeypatch):
    monkeypatch.setenv("TANKRUN_TUNING_LEVEL", "1")
    assert [options_from_keywords({"quick_select": is_quick}).tuning_level for is_quick in (False, True)] == [1, 0]


@pytest.mark.thorough
def test_irees_own_dispatches_and_flags_are_searched_in_the_whole_model(fake_timer, monkeypatch):
    monkeypatch.setattr("runner.codegen.tile_overrides.CHANGES", ("usual", "tile.first/2"))
    monkeypatch.setattr(
        "runner.builder.tuning_sites.EXTRA_FLAGS", {"cpu": {"usual": (), "O3": ("--iree-opt-level=O3",)}}
    )
    fake_timer.gain = lambda settings, is_end_to_end: 1 + len(settings) / 20
    x = torch.randn(512, 512)
    default, (model, result) = runner.compile(nn.ReLU(), x), tune_with_result(nn.ReLU(), x)
    assert (model.recipe.compiler_flags[-1], model.recipe.steering[0][1]) == ("--iree-opt-level=O3", "tile.first/2")
    assert [site.kind for site in result.sites] == ["program"] and torch.equal(CompiledModel(model)(x), default(x))


@pytest.mark.thorough
def test_a_convolution_gets_another_algorithm_and_the_weights_for_it(fake_timer, monkeypatch):
    monkeypatch.setattr("runner.tuning.tasks._MIN_KERNEL_SHARE", 2)
    monkeypatch.setattr("runner.tuning.tasks._program", lambda builder, shares: ())
    fake_timer.gain = lambda settings, is_end_to_end: 1.3 if settings == {"winograd": 2} else 0.99
    conv, x = nn.Conv2d(32, 32, 3, 1, 1).eval(), torch.randn(1, 32, 40, 40)
    model = runner.tune(conv, x, budget=AMPLE_S)
    assert configs(model) == [{"winograd": 2}]
    assert_close(model(x), conv(x).detach())


@pytest.mark.parametrize("settings", [{}, *thorough({"dynamic": True}, {"dtype": "int8"}, {"device": "vulkan"})])
def test_a_small_space_ends_the_search_and_no_code_is_timed_twice(fake_timer, settings, monkeypatch):
    # With dynamic rows, every tile and prefetch distance gives other code, which makes over a hundred trials.
    monkeypatch.setattr("runner.codegen.kernels.cpu.blocking.tiles_of", lambda unit: [])
    monkeypatch.setattr("runner.codegen.kernels.cpu.blocking._PREFETCH_DISTANCE", 0)
    fake_timer.gain = lambda settings, is_end_to_end: 0.97
    # K is prime, so every size of K block gives the same code. The int8 GEMM has no K blocks to choose from.
    model, result = tune_with_result(nn.Linear(397, 4).eval(), torch.randn(1, 397), **settings)
    assert not [site for site in result.sites if site.trials.keys() - {"timed", "duplicate"}]
    assert result.least_budget_s is None
    expected = "timed" if "dtype" in settings else "duplicate"
    assert configs(model) == [] and any(site.trials.get(expected) for site in result.sites)
    assert len(fake_timer.log) == len(fake_timer.built) == sum(site.trials.get("timed", 0) for site in result.sites)


def test_a_dynamic_kernel_is_tried_at_the_examples_sizes(norm, fake_timer):
    fake_timer.gain = lambda settings, is_end_to_end: 0.9
    _, result = tune_with_result(*norm, threads=2, dynamic_shapes=[{0: "rows"}])
    assert [site.trials.keys() for site in result.sites if site.kind == "kernel"] == [{"timed"}]


def test_a_dry_run_lists_the_tasks_and_tries_nothing(capfd, fake_timer):
    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Linear(64, 48)\n")
    flags = ("--class-name", "net", "--input-shape", "30,64", "--dry-run")
    status, result, _ = tankrun(capfd, "tune", "net.py", "missing.py", *flags)
    ((site,), (failure,)) = result["models"][0]["sites"], result["failures"]
    assert (status, failure["model"], site["name"], site["share"]) == (2, "missing.py", "linear_0 30x48", 1)
    assert site["schedules"] > 1 and not site["trials"] and not fake_timer.built


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 0}, "The budget must"),
        ({"verify": False}, "Leave out --no-verify"),
        ({"quick_select": True}, "--quick-select contradict"),
        ({"scheduler": "example"}, "tcp://"),
    ],
)
def test_what_cannot_be_tuned_is_refused_before_any_build(norm, compiles, settings, message):
    with pytest.raises(runner.RunnerError, match=message):
        runner.tune(*norm, **settings)
    assert not compiles
