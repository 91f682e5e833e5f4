import pytest


@pytest.fixture
def calls_of(server):
    """Reads a result, and gives it with the number of requests that this took."""

    def read(engine, result):
        before = server.count
        return engine.rows(result), server.count - before

    return read
