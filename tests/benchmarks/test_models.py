"""The catalogue, as model x static or dynamic x device. It runs only when this folder is named: see docs/suite.md."""

import pytest

# The other tests make these errors, but real checkpoints have their oddities.
pytestmark = pytest.mark.filterwarnings("default::runner.errors.RunnerWarning", "default::tank.errors.TankWarning")


def test_model(tankrun, tankrun_case):
    model = tankrun.check(tankrun_case.name, dynamic=tankrun_case.dynamic)
    assert bool(model.signature.sizes.dimensions) == tankrun_case.dynamic
