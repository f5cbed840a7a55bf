import filelock
import pytest

import runner
from tests import decoders


@pytest.fixture
def built(request, tmp_path_factory):
    """Gives a tiny model and its build. Each is built once, for all the tests and the workers that they run on."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if hasattr(request.config, "workerinput") else base

    def build(kind):
        model, path = decoders.make(kind), shared / f"{kind}.tankrun"
        with filelock.FileLock(f"{path}.lock"):
            if not path.exists():
                runner.compile(model, task="generate", max_length=1000).save(path)
        fast = runner.load(path)
        assert fast.recipe.name == "fused" and fast.verification.verified
        return model, fast, path

    return build
