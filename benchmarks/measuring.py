"""Times a piece of work in a process of its own, so that its memory and its imports are its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
QUIET = {
    "DO_NOT_TRACK": "1",
    "SCARF_NO_ANALYTICS": "true",
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "SPARK_LOCAL_IP": "127.0.0.1",
    "DATABRICKS_HOST": "http://127.0.0.1:9",
    "DATABRICKS_AUTH_TYPE": "pat",
    "OPENAI_API_KEY": "unused",
}


def in_child(
    module: str, *arguments: object, python: object = sys.executable, seconds: float = 3600
) -> list[dict[str, Any]]:
    """The measurements that the module reports, then its error if it fails."""
    environment = os.environ | QUIET | {"PYTHONPATH": str(ROOT), "PYSPARK_PYTHON": str(python)}
    with tempfile.TemporaryDirectory() as folder:
        command = [str(python), "-m", module, *map(str, arguments)]
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                check=False,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return [{"error": f"not done after {seconds:g} s"}]
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"')]
    return reports + ([{"error": done.stderr.strip().rpartition("\n")[2][:120]}] if done.returncode else [])


def measure(work: Callable[[], Any]) -> tuple[Any, dict[str, float]]:
    """CPU includes child processes, such as Spark's JVM and workers.

    Memory is the peak of this process, or of a command that it has run to its end.
    """
    cpu, started = _cpu_seconds(), time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return result, {"seconds": seconds, "cpu": _cpu_seconds() - cpu, "megabytes": megabytes}


def report(**fields: Any) -> None:
    print(json.dumps(fields), flush=True)


def duckdb_connection() -> Any:
    import duckdb

    return duckdb.connect(config={"autoinstall_known_extensions": False})


def spark_session(remote: bool = False) -> Any:
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.remote("local[2]") if remote else SparkSession.builder.master("local[2]")
    local = ("spark.driver.host", "spark.driver.bindAddress", "spark.connect.grpc.binding.address")
    quiet = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.memory": "4g",
    }
    return builder.config(map=dict.fromkeys(local, "127.0.0.1") | quiet).getOrCreate()


def _cpu_seconds() -> float:
    return sum(
        sum(process.cpu_times()[:4]) for process in (psutil.Process(), *psutil.Process().children(True))
    )
