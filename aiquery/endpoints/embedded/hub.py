"""Chooses a model's files in a Hugging Face repository, and downloads them."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils.tqdm import tqdm
from rich.filesize import decimal

from aiquery.endpoints.embedded.convert import DESCRIPTION_FILES, Conversion
from aiquery.endpoints.embedded.reporter import Reporter
from aiquery.errors import SetupError

_PREFERRED = ("Q4_K_M", "Q4_K_S", "Q5_K_M", "Q4_0", "Q6_K", "Q8_0", "F16", "FP16", "BF16")
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf$", re.IGNORECASE)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def fetch(repo: str, tag: str | None, file: str | None, folder: Path, reporter: Reporter) -> Path:
    """Put the model into `folder` as GGUF, and return its first file."""
    source = _Repository(repo, reporter)
    gguf_files = [name for name in source.sizes if name.endswith(".gguf") and not _NOT_A_MODEL.search(name)]
    if gguf_files or tag or file:
        parts = _choose(repo, gguf_files, tag, file)
        source.announce(f"{repo}/{parts[0]}", parts, folder)
        source.download(parts, folder)
        return folder / parts[0]

    weights = list(filter(_WEIGHTS.fullmatch, source.sizes))
    if not weights:
        raise SetupError(f"{repo} has no GGUF or safetensors weights. Set local_model to a GGUF repository.")
    descriptions = [name for name in DESCRIPTION_FILES if name in source.sizes]
    original = folder / "original"
    source.announce(repo, descriptions + weights, folder)
    source.download(descriptions, original)
    conversion = Conversion(repo, original)  # refuses before the weights are downloaded
    source.download(weights, original)
    conversion.write([original / name for name in weights], folder / "model.gguf", reporter)
    shutil.rmtree(original)
    return folder / "model.gguf"


def _choose(repo: str, files: list[str], tag: str | None, file: str | None) -> list[str]:
    models: dict[str, list[str]] = {}
    for name in sorted(files):
        whole = _PART.sub("", name)
        if name == whole or whole not in files:  # some repositories hold a model both whole and in parts
            models.setdefault(whole, []).append(name)

    def tagged(wanted: str) -> list[str]:
        return [name for name in models if re.search(rf"(^|[-_./]){wanted}\.gguf$", name, re.IGNORECASE)]

    if file:
        found = [name for name in models if name == _PART.sub("", file)]
    elif tag:
        found = tagged(tag)
    else:
        found = next(filter(None, map(tagged, _PREFERRED)), list(models))
    if len(found) != 1:
        raise SetupError(
            f"{repo} has {len(found) or 'no'} GGUF files that match {file or tag or 'the default choice'}. "
            f"Set local_model to {repo}/FILE; it has: {', '.join((found or list(models))[:30]) or 'none'}."
        )
    return models[found[0]]


class _Repository:
    """One commit of a repository, so that its files belong together."""

    def __init__(self, repo: str, reporter: Reporter) -> None:
        self._repo, self._reporter = repo, reporter
        self._api = HfApi()
        self._done = 0
        with self._explained():
            self._commit = self._api.model_info(repo, timeout=30).sha
            entries = self._api.list_repo_tree(repo, recursive=True, revision=self._commit)
            self.sizes = {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}

    def announce(self, what: str, names: list[str], folder: Path) -> None:
        total = sum(self.sizes[name] for name in names)
        self._reporter.begin(f"Downloading {what} ({decimal(total)}), once, to {folder.parent}", total)

    def download(self, names: Iterable[str], folder: Path) -> None:
        repository = self

        class Counter(tqdm):
            counted = 0

            def update(self, n: Any = 1) -> None:
                self.counted += n
                # The client may keep two bars for one file: bytes received, and bytes written.
                repository._done = max(repository._done, before + self.counted)
                repository._reporter.update(repository._done)

        for name in names:
            before = self._done
            with self._explained():
                self._api.hf_hub_download(
                    self._repo, name, revision=self._commit, local_dir=folder, tqdm_class=Counter
                )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the OS's
            if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
                raise SetupError(
                    f"Hugging Face has no model {self._repo!r} that you may read (HTTP "
                    f"{error.response.status_code}). Check local_model; a gated one needs HF_TOKEN."
                ) from None
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise SetupError(
                f"The model {self._repo!r} is not cached and could not be downloaded: {cause}. "
                "Check the network and the disk, or set local_model to a GGUF file."
            ) from None
