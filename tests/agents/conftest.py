import pytest


@pytest.fixture(autouse=True)
def _with_the_scripted_model(scripted_model):
    pass


@pytest.fixture
def ran():
    return []


@pytest.fixture
def pay(ran):
    def pay(to: str) -> str:
        ran.append(to)
        return f"paid {to}"

    return pay
