"""How long it takes to score stored answers, and to open a large report.

Run `python -m benchmarks.evaluation`, with `chromium` on PATH. It exits with 1 if a target is missed.
"""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
from playwright.sync_api import sync_playwright

import aiquery
from tests.evaluation.test_report import OFFLINE
from tests.stand_ins.counting import CountingServer

TARGET_SECONDS_TO_SCORE_100_000 = 10
TARGET_SECONDS_TO_OPEN_10_000 = 3
SCORERS = ["exact", "normalized", "numeric", "length(result) < 80"]
QUESTIONS = """
    SELECT i AS id, 'What is the number of the order that customer asked about? It is ' || i AS question,
        (i - i % 2)::VARCHAR AS answer, 'The order that you asked about is number ' || i || '.' AS stored
    FROM range({}) AS t(i)"""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def scoring(ai: aiquery.Registration, server: CountingServer, rows: int, name: str) -> float:
    data = ai.connection.sql(QUESTIONS.format(rows))

    def summary(variant: Any, run: str | None = None) -> Any:
        return ai.evaluate(data, [variant], scorers=SCORERS, run=run).summary()

    calling, first = timed(lambda: summary("bot", name))
    assert server.count == rows
    server.received.clear()  # or the garbage collector's walks over these requests would be timed too
    from_run, again = timed(lambda: summary("bot", name))
    from_column, _ = timed(lambda: summary({"response": "stored"}))
    assert server.count == 0 and first == again
    print(f"{rows:,} rows, {len(SCORERS)} scorers, {name}")
    print(f"  calling a loopback server, and scoring  {calling:6.2f} s")
    print(f"  scoring the answers of a named run      {from_run:6.2f} s  ({from_run / calling:.2f} of that)")
    print(
        f"  scoring the answers in a column         {from_column:6.2f} s  ({from_column / calling:.2f} of that)"
    )
    return max(from_run, from_column)


def opening(ai: aiquery.Registration, rows: int, path: Path) -> float:
    variants = ["bot", {"endpoint": "model", "prompt": "{question}, or {answer}"}]
    result = ai.evaluate(ai.connection.sql(QUESTIONS.format(rows)), variants, scorers=SCORERS)
    writing, _ = timed(lambda: result.report(path))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        opened, _ = timed(lambda: (page.goto(path.as_uri()), page.locator(".row").first.wait_for()))
        filtered, _ = timed(lambda: page.fill("#search", f"it is {rows - 1}"))
        assert page.locator(".row").count() == 1
    print(f"A report of {rows:,} rows and 2 traced variants, {path.stat().st_size / 1e6:.0f} MB")
    print(f"  written in {writing:.2f} s, opened in {opened:.2f} s, filtered in {filtered:.2f} s")
    return opened


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=100_000)
    parser.add_argument("--report-rows", type=int, default=10_000)
    sizes = parser.parse_args()
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    with tempfile.TemporaryDirectory() as folder, CountingServer() as server:
        settings: dict[str, Any] = {
            "endpoints": server.endpoints,
            "state_dir": f"{folder}/state",
            "warehouse": f"{folder}/warehouse",
            "progress": False,
        }
        with aiquery.register(connection, **settings) as ai:
            scored = scoring(ai, server, sizes.answers, "untraced")
        with aiquery.register(connection, trace_destination="main.agents.eval", **settings) as ai:
            scored = max(scored, scoring(ai, server, sizes.answers, "traced"))
            opened = opening(ai, sizes.report_rows, Path(folder, "report.html"))
    met = scored < TARGET_SECONDS_TO_SCORE_100_000 and opened < TARGET_SECONDS_TO_OPEN_10_000
    print("Both targets are met." if met else "A target is missed.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
