import pytest

from tests.support import python

STATE = """
    import torch, runner
    from runner.perf.bench import torch_gpu

    backends = torch.backends
    switches = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn

    def state():
        found = [switch.fp32_precision for switch in switches]
        for older in (backends.cuda.matmul, backends.cudnn):
            try:
                found.append(older.allow_tf32)
            except RuntimeError:
                found.append("raises")
        return found
"""


@pytest.mark.thorough
def test_either_interface_may_have_been_used_and_is_left_as_it_was():
    code = """
    for setting in [
        "pass",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = True, False",
        "backends.fp32_precision = 'tf32'",
    ]:
        exec(setting)
        before = state()
        for is_allowed, precision in [(True, "tf32"), (False, "ieee")]:
            with torch_gpu.tf32(is_allowed):
                assert state()[:3] == [precision] * 3 and backends.cudnn.allow_tf32 == is_allowed, setting
        runner.compile(torch.sin, torch.ones(2), verify=False)
        assert state() == before, setting
    print("raises" in before)
    """
    assert python(STATE + code) == "True"
