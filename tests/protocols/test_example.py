"""examples/agent.py, called as docs/agents.md shows."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(tmp_path):
    (folder := tmp_path / "agent").mkdir()
    command = [sys.executable, ROOT / "examples" / "agent.py", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


@pytest.mark.slow
def test_the_example_agent_answers_the_pages_statements(duck, example):
    page = (ROOT / "docs" / "agents.md").read_text()
    ask, store, resume = [sql for sql in re.findall(r"```sql\n(.*?)```", page, re.DOTALL) if "'shop'" in sql]
    for mode in ("sync", "stream"):
        duck.register({"shop": {"url": example, "protocol": "responses", "mode": mode}})
        assert duck.column(ask) == ["Order 7 is shipped."]
        duck.connection.execute("DROP TABLE IF EXISTS asked")
        duck.connection.execute(store)
        assert duck.rows("SELECT r.status, r.agent_trace_id FROM asked") == [
            ("completed", None),
            ("interrupted", None),
        ]
        assert duck.column(resume) == ["Order 8 is refunded."]
    assert (
        duck.value("SELECT ai_conversation('shop', ['Where is it?', '8'])")[1] == "Order 8 is being packed."
    )
