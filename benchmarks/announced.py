"""A job against a server that announces 3,000 requests a minute in its headers, and is not declared so.

Run `python -m benchmarks.announced`.
"""

import tempfile
import time

import aiquery
from benchmarks.measuring import duckdb_connection
from tests.stand_ins.announcing import Announced
from tests.stand_ins.counting import CountingServer

LIMIT = 3000
CASES = {
    "little left at first": (Announced(LIMIT, 20), 1500, 20, 0.02),
    "the same, with slow answers": (Announced(LIMIT, 20), 1500, 20, 1.0),
    "only a second's share at once": (Announced(LIMIT, 50, honest=False), 1500, 50, 0.02),
    "a whole minute's left": (Announced(LIMIT, LIMIT), 4500, LIMIT, 0.02),
}


def main() -> None:
    print("| Server | Rows | s | this / ideal | refused |\n" + "|---" * 5 + "|")
    for name, (limit, rows, burst, delay) in CASES.items():
        with CountingServer() as server, tempfile.TemporaryDirectory() as folder:
            server.answer = lambda call, limit=limit, delay=delay: limit.after(delay, call)
            with aiquery.register(duckdb_connection(), endpoints=server.endpoints, state_dir=folder) as ai:
                result = ai.sql(f"SELECT ai_query('model', 'row ' || i) FROM range({rows}) t(i)")
                started = time.perf_counter()
                result.fetchall()
                seconds = time.perf_counter() - started
        ideal = (rows - burst) / (LIMIT / 60) + delay
        print(f"| {name} | {rows:,} | {seconds:.1f} | {seconds / ideal:.2f} | {limit.refused} |", flush=True)


if __name__ == "__main__":
    main()
