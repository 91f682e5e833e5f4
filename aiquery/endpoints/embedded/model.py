"""Starts and stops the child process that fetches and serves the model.

A process of its own keeps llama.cpp's logs, signal handlers and crashes away from the user's.
"""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import closing, suppress
from typing import IO

from aiquery.endpoints.embedded.display import Display
from aiquery.errors import CancelledError, SetupError, require_extra

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT_TOKENS = 4096


class EmbeddedModel:
    """An OpenAI-compatible server on loopback, which lives no longer than this object or this process.

    `model` is a GGUF file, or on Hugging Face `owner/repo`, `owner/repo:Q4_K_M` or `owner/repo/file.gguf`.
    `context_tokens` bounds each request's prompt and answer together.

        model = EmbeddedModel()
        base_url, api_key = model.start()
        ...
        model.close()
    """

    slots = 4
    """How many requests it serves at once."""

    def __init__(
        self,
        model: str = DEFAULT_MODEL,
        *,
        threads: int | None = None,
        context_tokens: int = DEFAULT_CONTEXT_TOKENS,
        show_progress: bool = True,
    ) -> None:
        self._model = model
        self._threads = threads or _default_threads()
        self._context_tokens = context_tokens
        self._show_progress = show_progress
        self._starting = threading.Lock()
        self._closes = 0
        self._process: subprocess.Popen[bytes] | None = None
        self._address: tuple[str, str] | None = None

    def start(self) -> tuple[str, str]:
        """The base URL and API key. Blocks while it fetches and loads the model, unless that is running."""
        closes = self._closes
        with self._starting:
            if self._address and self._process and self._process.poll() is None:
                return self._address
            require_extra("local", "xllamacpp", "gguf", "huggingface_hub")
            self._address = None
            with tempfile.TemporaryFile() as log:
                process = self._process = _spawn(log)
                stop = weakref.finalize(self, _stop, process)
                try:
                    address = self._await_address(process) if closes == self._closes else None
                    if closes != self._closes:
                        raise CancelledError("The local model was closed while it was starting.")
                    if address is None:
                        raise SetupError(self._why_it_ended(process, log))
                except BaseException:
                    stop()
                    raise
            self._address = address
            return address

    def close(self) -> None:
        """Stop the server, or its download. A later `start` gives a new address and key."""
        self._closes += 1
        if process := self._process:
            _stop(process)

    def _await_address(self, process: subprocess.Popen[bytes]) -> tuple[str, str] | None:
        assert process.stdin and process.stdout
        api_key = secrets.token_urlsafe(32)
        server = {
            "api_key": api_key,  # by pipe, since arguments and the environment show in process lists
            "slots": self.slots,
            "threads": self._threads,
            "context_tokens": self._context_tokens,
        }
        with suppress(OSError, ValueError):  # it has ended already; the caller finds out why
            process.stdin.write(json.dumps({"model": self._model, "server": server}).encode() + b"\n")
        with process.stdout, closing(Display(self._show_progress)) as display:
            for line in process.stdout:
                with suppress(json.JSONDecodeError):  # a start-up hook may print before the worker runs
                    match json.loads(line):
                        case {"url": url}:
                            return url, api_key
                        case {"error": message}:
                            raise SetupError(message)
                        case {"step": step, "total": total}:
                            display.begin(step, total)
                        case {"done": done}:
                            display.update(done)
        return None

    def _why_it_ended(self, process: subprocess.Popen[bytes], log: IO[bytes]) -> str:
        code = process.wait()
        log.seek(0)
        last_lines = " | ".join(log.read().decode(errors="replace").strip().splitlines()[-6:])
        return (
            f"The local model {self._model!r} could not be loaded. Check that it is a whole chat model that "
            f"fits in memory, or set local_model to another. Exit code {code}: {last_lines[-900:]}"
        )


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # llama.cpp's threads wait for each other, so one that shares a core with the engine stalls them all.
    return max(1, min(8, cores - 1))


def _spawn(log: IO[bytes]) -> subprocess.Popen[bytes]:
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "aiquery.endpoints.embedded.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
            env=environment,
            # Out of reach of Ctrl-C, which stops a query and must leave the model for the next one.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except OSError as error:
        raise SetupError(f"The local model's process could not be started: {error}") from None


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    if process.stdin:
        process.stdin.close()
