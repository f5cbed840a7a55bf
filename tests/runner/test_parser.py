import pytest
import torch

import runner
from runner import parser
from runner.core.options.parsers import InputShape
from runner.core.options.table import FLAGS
from runner.errors import RunnerWarning, UsageError
from tests.support import python


def options(command_line="", **keywords):
    parser.args = parser.parse_known_args(command_line.split() if isinstance(command_line, str) else command_line)[0]
    return parser.options_from_keywords(keywords)


def test_importing_does_no_work(cache):
    code = """
        import sys, runner, tank
        print([name for name in ("torch", "numpy", "iree", "argparse") if name in sys.modules])
        import runner.parser
        print("args" in vars(runner.parser), runner.parser.args.device, runner.parser.unknown, "torch" in sys.modules)
    """
    assert python(code, "-h", "--device", "VULKAN://0", "--their-flag", "3").splitlines() == [
        "[]",
        "False vulkan:0 ['-h', '--their-flag', '3'] False",
    ]
    assert not cache.exists()


def test_the_namespace_takes_only_sharks_own_flags():
    line = "--dev cuda --threads 3 --cache-dir x --seed 1 --model m --trust_remote --tank_url u -h -- --device cuda"
    theirs = line.split()
    args, unknown = parser.parse_known_args(["--num-iterations", "7", *theirs])
    assert (vars(args), unknown) == ({"num_iterations": 7}, theirs)
    assert (args.device, args.num_warmup_iterations, args.device_allocator) == ("cpu", 5, ("caching",))
    assert not hasattr(args, "trust_remote")


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--enable_tf32"], "enable_tf32", True),
        (["--enable-tf32", "False"], "enable_tf32", False),
        (["--enable_tf32=true"], "enable_tf32", True),
        (["--no-update_tank"], "update_tank", False),
        (["--no-vulkan_debug_utils", "--vulkan_validation_layers"], "vulkan_validation_layers", True),
        (["--device", "CUDA://1"], "device", "cuda:1"),
        (["--device_allocator"], "device_allocator", ()),
        (["--device_allocator", "debug", "caching"], "device_allocator", ("debug", "caching")),
        (["--dispatch_benchmarks", "10", "2,3"], "dispatch_benchmarks", "2,3,10"),
        (["--dispatch_benchmarks", "None"], "dispatch_benchmarks", None),
        (["--additional_compile_args", "--a='b c' --d", "--additional_compile_args=--e"],
         "additional_compile_args", ("--a=b c", "--d", "--e")),
    ],
)  # fmt: skip
def test_spellings_and_that_none_swallows_the_model(words, name, value):
    args, unknown = parser.parse_known_args([*words, "MODEL"])
    assert (getattr(args, name), unknown) == (value, ["MODEL"])


def test_precedence_is_keyword_flag_variable_default(monkeypatch):
    assert options().num_iterations == 100
    monkeypatch.setenv("TANKRUN_NUM_ITERATIONS", "1")
    assert options().num_iterations == parser.args.num_iterations == 1
    assert options("--num_iterations 2").num_iterations == 2
    assert options("--num_iterations 2", num_iterations=3).num_iterations == 3


@pytest.mark.parametrize("bad", ["--device tpu", "--device", "--device cpu --device cpu-sync"])
def test_a_bad_flag_never_exits_and_raises_only_when_it_is_used(bad):
    assert options(bad, device="cpu-task").device == "cpu-task"
    with pytest.raises(UsageError, match="--device, from the command line"):
        options(bad)


def test_the_namespace_configures_a_compile_and_can_be_assigned(tmp_path):
    options(["--local_tank_cache", str(tmp_path / "theirs"), "--their-flag"])
    parser.args.task_topology_max_group_count = 3
    assert runner.compile(torch.relu, (torch.ones(2),))._loaded.settings.threads == 3
    assert (tmp_path / "theirs" / "blobs").exists()


def test_keywords_take_aliases_and_typed_values(monkeypatch):
    monkeypatch.setenv("TANKRUN_TRUST_REMOTE", "1")
    chosen = options(threads=2, kernel_type=torch.half, no_verify=True, input_shape=[(1, 2), "ids = 3 x 4:long"])
    assert (chosen.task_topology_max_group_count, chosen.dtype, chosen.verify) == (2, "float16", False)
    assert chosen.input_shape == (InputShape(None, (1, 2), None), InputShape("ids", (3, 4), "int64"))
    assert not chosen.trust_remote


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"devcie": "cpu"}, "Did you mean device"),
        ({"precision": "int8"}, "Did you mean dtype"),
        ({"threads": 0}, "from 1 to 64"),
        ({"threads": 1.5}, "whole number"),
        ({"rtol": "nan"}, "must be a number"),
        ({"compile_timeout": 0}, "above 0"),
        ({"input_shape": "1,,3"}, "must look like"),
        ({"input_shape": "1,-3"}, "must look like"),
        ({"input_shape": "3:text"}, "unknown dtype"),
        ({"additional_compile_args": "'open"}, "cannot be split"),
        ({"threads": 1, "task_topology_max_group_count": 2}, "both 1 and 2"),
        ({"force_update_tank": True, "update_tank": False}, "contradict"),
        ({"device": "cpu-sync", "threads": 2}, "contradict"),
        ({"dtype": "int8", "device": "vulkan"}, "no int8 kernels for vulkan"),
        ({"quant_file": "ranges.json"}, "applies only to int8"),
    ],
)
def test_bad_options_are_refused(keywords, message):
    with pytest.raises(UsageError, match=message):
        options(**keywords)


def test_a_flag_for_another_device_warns():
    with pytest.warns(RunnerWarning, match="--enable_tf32 has no effect"):
        options("--enable_tf32")


def test_no_two_flags_share_a_spelling():
    spellings = [spelling for flag in FLAGS.values() for spelling in (flag.name, *flag.aliases)]
    assert len(spellings) == len(set(spellings))
