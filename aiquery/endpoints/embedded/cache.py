"""Turns a model's name into a GGUF file on this machine, fetching it at most once."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from aiquery.endpoints.embedded.reporter import Reporter
from aiquery.errors import SetupError

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(:(?P<tag>[\w-]+)|/(?P<file>.+\.gguf))?")


def find_model(model: str, reporter: Reporter) -> Path:
    """The file that `model` names, or the first of its parts."""
    try:
        path = Path(os.path.expanduser(model))
        if path.is_file():
            return _checked(path, model)
        if name := _HUB_NAME.fullmatch(model):
            return _cached(name, reporter)
    except OSError as error:
        raise SetupError(
            f"The local model {model!r} cannot be read or stored: {error}. "
            "AIQUERY_CACHE_DIR moves the cache to another folder."
        ) from None
    raise SetupError(
        f"There is no model file {model!r}. Set local_model to a GGUF file, or to a Hugging Face name: "
        "owner/repo, owner/repo:Q4_K_M or owner/repo/file.gguf."
    )


def _checked(path: Path, model: str) -> Path:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise SetupError(f"The local model {model!r} is not a GGUF file. Set local_model to one that is.")
    return path


def _cache_folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("AIQUERY_CACHE_DIR") or Path(shared, "aiquery")).expanduser()


def _first_file(folder: Path) -> Path | None:
    return min(folder.rglob("*.gguf"), default=None)


def _cached(name: re.Match[str], reporter: Reporter) -> Path:
    """An entry is built beside its place and then renamed, so it is either whole or absent."""
    model = name[0]
    entry = _cache_folder() / "models" / quote(model, safe="")
    if path := _first_file(entry):
        return path
    for folder in entry.parent.parent, entry.parent:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (entry.parent / ".gitignore").write_text("*\n")
    lock = FileLock(f"{entry}+lock")
    with suppress(Timeout):
        lock.acquire(timeout=1)
    if not lock.is_locked:
        reporter.begin(f"Waiting for another process to download {model}")
        lock.acquire()
    staging = Path(f"{entry}+partial")
    try:
        if path := _first_file(entry):
            return path
        from aiquery.endpoints.embedded.hub import fetch  # slow to import, and a cached model needs no hub

        for leftover in staging, entry:
            shutil.rmtree(leftover, ignore_errors=True)
        path = _checked(fetch(name["repo"], name["tag"], name["file"], staging, reporter), model)
        for part in staging.rglob("*.gguf"):
            with part.open("rb+") as file:
                os.fsync(file.fileno())
        staging.rename(entry)
        return entry / path.relative_to(staging)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        lock.release()
