"""Every feature through every interface, on small and large inputs, against a server that answers at once.

Run `python -m benchmarks.features`. Each time is also given as a ratio to its input's first line.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import server
from benchmarks.interfaces import FEATURES, INTERFACES
from benchmarks.measuring import in_child, measure, report

INPUTS = ["100x40", "100000x40", "100x50000", "100000x50000"]


def write_prompts(path: Path, rows: int, size: int) -> None:
    chance = random.Random(rows + size)
    words = ["".join(chance.choices("etaoinshrdlué", k=chance.randint(2, 9))) for _ in range(size)]
    text, step = " ".join(words * 2), min(100_000, max(1, 2**24 // size))
    with pq.ParquetWriter(path, pa.schema({"id": pa.int64(), "q": pa.string()})) as writer:
        for start in range(0, rows, step):
            ids = range(start, min(rows, start + step))
            prompts = [f"row {i} {text[i % size : i % size + size]}" for i in ids]
            writer.write_table(pa.table({"id": ids, "q": prompts}))


def child(url: str, folder: str, interface: str, *features: str) -> None:
    first, timed = Path(folder, "first.parquet"), Path(folder, "timed.parquet")
    for name in features:
        feature = FEATURES[name]
        with INTERFACES[interface].prepare(url, feature) as run:
            run(timed if feature.run else first)
            server.counts(url)
            rows, measured = measure(lambda run=run: run(timed))
        if rows != pq.read_metadata(timed).num_rows:
            raise SystemExit(f"{name} answered {rows} rows")
        report(feature=name, requests=server.counts(url)["requests"], **measured)


def compare(url: str, given: str, interfaces: list[str], wanted: list[str]) -> None:
    baseline, (rows, size) = None, map(int, given.split("x"))
    with tempfile.TemporaryDirectory() as folder:
        write_prompts(Path(folder, "first.parquet"), 8, size)
        write_prompts(Path(folder, "timed.parquet"), rows, size)
        for name in interfaces:
            interface = INTERFACES[name]
            features = [feature for feature in wanted if interface.offers(FEATURES[feature])]
            # A process for each feature gives each its own peak of memory, but Spark is slow to start.
            for group in [features] if interface.on_spark and features else [[f] for f in features]:
                for r in in_child("benchmarks.features", "--child", url, folder, name, *group):
                    if "error" in r:
                        print(f"| {given} | {name} | failed: {r['error']} |", flush=True)
                        continue
                    baseline = baseline or r["seconds"]
                    print(
                        f"| {given} | {name} | {r['feature']} | {r['seconds']:.2f} | {r['seconds'] / baseline:.2f} "
                        f"| {r['cpu'] / rows * 1e6:,.0f} | {r['requests']:,} | {r['megabytes']:.0f} |",
                        flush=True,
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", default=INPUTS, help="ROWSxBYTES")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=list(INTERFACES))
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    options = parser.parse_args()
    print(
        "| input | interface | feature | s | ratio | CPU µs a row | requests | peak MB |\n" + "|---" * 8 + "|"
    )
    with server.running() as url:
        for given in options.inputs:
            compare(url, given, options.interfaces, options.features)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main()
