import pytest


@pytest.fixture(autouse=True)
def _with_the_scripted_model(scripted_model):
    pass
