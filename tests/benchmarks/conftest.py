import pytest


@pytest.fixture(autouse=True)
def cache():
    """Unlike the other tests, the suite uses the tank, the variables and the folder of whoever runs it."""
