import pytest


@pytest.fixture(autouse=True)
def cache():
    """Unlike the other tests, the suite uses the tank, the variables and the folder of whoever runs it."""


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once():
    """Its compile times are real."""
