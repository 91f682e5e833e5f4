"""The committed notebooks, and what a real Jupyter kernel shows and interrupts."""

import contextlib
import re
import shutil
import time
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from tests.child import CONNECT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# What each has to print, whichever model answers.
SIGNS_OF_SUCCESS = {
    "1_first_query": ["reused 5 stored answers", "cut off at the token limit", "p50_ms"],
    "2_evaluation": ["question last against question first on normalized", "of 60 rows", "report.html"],
    "3_spark_crash_and_resume": ["exit status -9", "stored answers", "100,000 rows written"],
    "4_supervisor": ["Order 1042 is shipped", "get_order", "TOOL"],
}


def printed(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return "\n".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_with_output_and_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not re.search(r"/(home|root|tmp|Users)/|site-packages", path.read_text("utf-8"))
    committed = printed(notebook)

    folder = shutil.copytree(path.parent, tmp_path / "notebooks", ignore=shutil.ignore_patterns(".*"))
    (folder / "aiquery.toml").write_text('local_model = "HuggingFaceTB/SmolLM2-135M-Instruct"')
    NotebookClient(notebook, timeout=280, resources={"metadata": {"path": folder}}).execute()
    for sign in SIGNS_OF_SUCCESS[path.stem]:
        assert sign in committed and sign in printed(notebook)


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel()

    def start(self, code):
        self.cell = self.client.execute(code, stop_on_error=False)

    def finish(self):
        """The cell's stderr, result and error."""
        shown = {"stderr": "", "result": None, "error": None}
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            content = message["content"] if message["parent_header"].get("msg_id") == self.cell else {}
            if content.get("execution_state") == "idle":
                return shown
            if content.get("name") == "stderr":
                shown["stderr"] += content["text"]
            if "data" in content:
                shown["result"] = content["data"]["text/plain"]
            if "ename" in content:
                shown["error"] = f"{content['ename']}: {content['evalue']}"

    def run(self, code):
        self.start(code)
        shown = self.finish()
        assert shown["error"] is None
        return shown

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("engine_name", CONNECT)
def test_a_kernel_shows_progress_and_its_interrupt_stops_the_calls(engine_name, server, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    query = "len(fetch(con.sql(\"SELECT ai_query('bot', concat('q', id)) FROM range({}) AS t(id)\")))"
    server.delay = 0.1
    with contextlib.closing(Kernel()) as kernel:
        kernel.run(
            "import aiquery; from tests.child import fetch, start_spark\n"
            f"{CONNECT[engine_name]}\n"
            f"ai = aiquery.register(con, endpoints={server.endpoints}, max_concurrency=4)"
        )
        kernel.start(query.format(10_000))
        server.wait_for(20)
        kernel.manager.interrupt_kernel()
        interrupted = time.monotonic()
        assert kernel.finish()["error"]
        time.sleep(max(0, interrupted + 1.5 - time.monotonic()))
        assert server.received[-1].time < interrupted + 1

        before = server.count
        shown = kernel.run(query.format(40))
        assert (shown["result"], server.count - before) == ("40", 40)
        assert "4 in flight" in shown["stderr"]
        assert shown["stderr"].rpartition("\r")[2].startswith("40 done, 0 failed, 0 in flight")
