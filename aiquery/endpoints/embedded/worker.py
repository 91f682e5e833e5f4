"""The child process: fetches the model, serves it, and ends with its parent."""

import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from aiquery.endpoints.embedded.cache import find_model
from aiquery.endpoints.embedded.reporter import Reporter
from aiquery.errors import SetupError

# Ends an answer that rambles. A request's own max_tokens takes its place.
MAX_ANSWER_TOKENS = 512


def _end_with_parent(parent: int) -> None:
    def when_the_pipe_closes() -> None:
        os.read(0, 1)
        os._exit(0)

    def when_orphaned() -> None:  # the pipe stays open while a fork of the parent lives
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(0)

    for watch in when_the_pipe_closes, when_orphaned:
        threading.Thread(target=watch, daemon=True).start()


def _serve(path: Path, *, api_key: str, slots: int, threads: int, context_tokens: int) -> Any:
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.model_alias = {"local"}
    params.hostnames = ["127.0.0.1"]
    params.port = 0
    params.api_keys = [api_key]
    params.ui = False
    params.endpoint_slots = False
    params.verbosity = 1  # errors only
    params.cache_ram_mib = 0
    params.n_parallel = slots
    params.n_ctx = slots * context_tokens
    params.ctx_shift = False  # a full context is an error, never a silent cut
    params.n_predict = MAX_ANSWER_TOKENS
    params.sampling.temp = 0.0
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    return xllamacpp.Server(params)


def main() -> None:
    parent = os.getppid()
    reporter = Reporter(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)  # whatever libraries print goes to the log
    request = json.loads(sys.stdin.readline())
    _end_with_parent(parent)
    try:
        path = find_model(request["model"], reporter)
    except SetupError as error:
        reporter.send(error=str(error))
        return
    try:
        server = _serve(path, **request["server"])
    except Exception as error:
        sys.exit(f"{path}: {error}")
    reporter.send(url=f"{server.listening_address}/v1")
    threading.Event().wait()


if __name__ == "__main__":
    main()
