"""`aiquery sql --explain` and `--dry-run`."""

import subprocess
import sys

import pytest

SCRIPT = """
CREATE TABLE t AS SELECT range AS id FROM range(100);
COPY t TO 'copy.csv';
SET VARIABLE greeting = ai_query('bot', 'hello');
COPY (SELECT ai_query('bot', id) FROM t ORDER BY id LIMIT 7) TO 'answers.csv'
"""


@pytest.mark.slow
def test_a_preview_sends_and_writes_nothing(server, tmp_path):
    (tmp_path / "aiquery.toml").write_text(f'[endpoints.bot]\nurl = "{server.url}"\nprotocol = "responses"\n')
    command = [sys.executable, "-m", "aiquery", "sql", SCRIPT, "--explain", "--dry-run", "--run", "first"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "-- Rules applied: limit first" in printed
    assert "-- 7 calls" in printed
    assert server.count == 0
    assert [path.name for path in tmp_path.iterdir()] == ["aiquery.toml"]
