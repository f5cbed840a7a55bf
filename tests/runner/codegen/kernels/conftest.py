import pytest


@pytest.fixture(autouse=True)
def on_poisoned_memory(poisoned):
    """Every test here also shows that its kernels write all of their results, and read no unwritten scratch."""
