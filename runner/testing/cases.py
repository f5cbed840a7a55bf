"""Defines the fixtures, and parametrizes the tests that use them by device, batch size and catalogue model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from runner.core.interface import output_files
from runner.core.options import parsers
from runner.core.targets import backends
from runner.errors import BuildError, ModelError, UsageError, VerificationError
from runner.parser import options_from_keywords
from runner.testing import summary
from runner.testing.settings import SETTINGS, Settings
from tank import catalogue
from tank.config import Config
from tank.errors import TankError

if TYPE_CHECKING:
    from runner.testing.harness import Harness

_FRAMEWORKS = {".onnx": "onnx", ".mlir": "mlir", ".mlirbc": "mlir"}
_EXPECTABLE = pytest.RaisesExc((BuildError, ModelError), check=lambda error: not isinstance(error, VerificationError))


@dataclass(frozen=True)
class CatalogueCase:
    """A test that takes `tankrun_case` gets one for each catalogue model, with static and with dynamic shapes."""

    name: str
    dynamic: bool


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    settings = metafunc.config.stash[SETTINGS]
    if "tankrun_case" in metafunc.fixturenames:
        metafunc.parametrize(("tankrun_case", "tankrun_device"), list(_catalogue_cases(settings)))
    elif "tankrun_device" in metafunc.fixturenames:
        metafunc.parametrize("tankrun_device", [pytest.param(name, marks=_skips(name)) for name in settings.devices])
    if "tankrun_batch_size" in metafunc.fixturenames and settings.batch_sizes:
        metafunc.parametrize("tankrun_batch_size", settings.batch_sizes, ids="batch{}".format)


@pytest.fixture
def tankrun_device() -> str:
    """Runs the test on each --device, or else on cpu, cuda and vulkan. It is skipped where the device is missing."""
    raise UsageError("Name tankrun_device among the test's arguments, so that there can be a test for each device.")


@pytest.fixture
def tankrun_batch_size() -> int | None:
    """Runs the test at each --batchsize. Without that option, the value is None."""
    return None


@pytest.fixture
def tankrun(
    request: pytest.FixtureRequest,
    tankrun_device: str,
    tankrun_batch_size: int | None,
    tmp_path_factory: pytest.TempPathFactory,
) -> Harness:
    """Provides `tankrun.check(model, args, kwargs, **options)`, which compiles a model, verifies it and returns it.

    `check` takes the arguments of `runner.compile`, and raises if the model cannot be built or gives a wrong answer.
    The test runs once for each `tankrun_device` and `tankrun_batch_size`. With --benchmark the model is also timed, and
    --save_fails or --save_repro writes a reproducer for each failing model or for every model.
    """
    from runner.testing.harness import Harness

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base
    keywords: dict[str, Any] = {"device": tankrun_device, "batch_size": tankrun_batch_size}
    timings = request.node.stash.setdefault(summary.TIMINGS, [])
    test, folder = request.node.nodeid, output_files.folder_name(request.node.name, request.node.nodeid)
    return Harness(request.config.stash[SETTINGS], test, folder, keywords, shared / "turns.lock", timings)


def _catalogue_cases(settings: Settings) -> Iterator[Any]:
    try:
        options = options_from_keywords({"catalogue": settings.flags.get("catalogue")}, with_namespace=False)
        listings = catalogue.read(Config.of(options).catalogues)
    except (UsageError, TankError) as error:
        pytest.fail(str(error), pytrace=False)
    for item in listings.values():
        framework = _FRAMEWORKS.get(Path(item.listing.source).suffix.lower(), "torch")
        for shape, device in ((shape, device) for shape in ("static", "dynamic") for device in settings.devices):
            marks = _skips(device)
            if reason := item.listing.expected_failure(shape, parsers.backend_of(device)):
                marks.append(pytest.mark.xfail(reason=reason, strict=True, raises=_EXPECTABLE))
            case = CatalogueCase(item.name, shape == "dynamic")
            yield pytest.param(case, device, marks=marks, id=f"{item.name}-{framework}-{shape}-{device}")


def _skips(device: str) -> list[pytest.MarkDecorator]:
    reason = backends.why_no_device(parsers.backend_of(device), parsers.index_of(device))
    return [pytest.mark.skip(reason=reason)] if reason else []
