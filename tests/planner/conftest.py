import os

import pytest

# For a user, a bug in a rule only leaves the query unplanned. Child processes inherit this too.
os.environ["AIQUERY_RAISE_PLANNER_BUGS"] = "1"


@pytest.fixture
def calls_of(server):
    """Reads a result, and gives it with the number of requests that this took."""

    def read(engine, result):
        before = server.count
        return engine.rows(result), server.count - before

    return read
