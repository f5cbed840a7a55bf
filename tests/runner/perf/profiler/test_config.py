from pathlib import Path

import pytest

import runner
from runner.perf.profiler import config

FORMS = {
    "a.yaml": "tools:\n  profile:\n    enable: True\n    ranks: [0, 2]\n    static_param:\n      start_step: 010\n",
    "a.TOML": "[profile]\nenable = true\nranks = [0, 2]\nstatic_param.start_step = 10\n",
    "a.json": '{"profile":\n {"enable": true, "ranks": [0, 2], "static_param": {"start_step": 10}}}\n',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_read_as_people_save_it(name, encoding):
    Path(name).write_text(FORMS[name], encoding, newline="\r\n")
    assert config.read(name) == config.ProfilerConfig(config.TimeProfile(enable=True, ranks=(0, 2)))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("profile: {enabled: true}", "no key `profile.enabled` .did you mean `enable`"),
        ("profile: {enable: maybe}", "`profile.enable` must be"),
        ("profile: {enable: true, static_param: {start_step: 11}}", "window of `profile` is empty"),
        ("memory_profile: {enable: true, end_step: 1}", "window of `memory_profile` is empty"),
        ("profile: {static_param: {level: level9}}", "level0 or level1 or level2"),
        ("profile: {static_param: {start_step: 1.5}}", "`profile.static_param.start_step`"),
        ("profile: {ranks: []}", "list of ranks"),
        ("profile: {enable: true, enable: false}", "there twice"),
        ("profile: [", "line 1"),
        ("profile: !!python/object/apply:os.getcwd []", "python/object"),
        ("", "table of keys"),
    ],
)
def test_a_mistake_is_refused_by_cause(content, cause):
    Path("a.yaml").write_text(content)
    with pytest.raises(runner.RunnerError, match=cause):
        runner.Profiler("a.yaml")
