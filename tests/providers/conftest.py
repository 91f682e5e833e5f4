import pytest


@pytest.fixture
def providers(monkeypatch):
    """Every hosted provider's usual variables lead to this stand-in."""
    from tests.stand_ins.providers import Providers

    with Providers() as running:
        running.sign_in(monkeypatch)
        yield running
