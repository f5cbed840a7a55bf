"""The catalogue, as model x static or dynamic x device. It runs only when this folder is named: see docs/suite.md."""


def test_model(tankrun, tankrun_case):
    model = tankrun.check(tankrun_case.name, dynamic=tankrun_case.dynamic)
    assert bool(model.signature.sizes.dimensions) == tankrun_case.dynamic
