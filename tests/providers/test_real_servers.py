"""Ollama and llama.cpp themselves, with a small model. They are skipped where those programs are missing."""

import contextlib
import hashlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import huggingface_hub
import psutil
import pytest

from aiquery.endpoints.embedded import EmbeddedModel
from tests.waiting import until

pytestmark = pytest.mark.skipif(
    not (shutil.which("ollama") and shutil.which("llama-server")), reason="needs ollama and llama-server"
)

CAPITAL = "'What is the capital of France?'"
SHORT = "modelParameters => {'temperature': 0, 'max_tokens': 60, 'stop': '.'}"
LABEL = "returnType => 'ENUM(''positive'', ''negative'')'"
TOO_LONG = "'The word is kiwi. ' || repeat('Here is some more text. ', 300) || 'Which word was it?'"
TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)


@contextlib.contextmanager
def running(command, url, **variables):
    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False).is_success

    with open(os.devnull, "w") as nowhere:
        process = psutil.Popen(command, env=os.environ | variables, stdout=nowhere, stderr=nowhere)
    try:
        until(is_ready, 120)
        yield
    finally:
        for each in (*process.children(recursive=True), process):
            each.kill()
        process.wait()


def add_model(host, name, files, **more):
    with httpx.Client(base_url=f"http://{host}/api", timeout=120, trust_env=False) as api:
        digests = {}
        for path, file in files.items():
            digests[path] = f"sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}"
            api.post(f"/blobs/{digests[path]}", content=file.read_bytes()).raise_for_status()
        model = {"model": name, "files": digests, "parameters": {"num_thread": 1}, "stream": False, **more}
        assert api.post("/create", json=model).json() == {"status": "success"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIQUERY_CACHE_DIR", str(folder))
        with contextlib.closing(EmbeddedModel("HuggingFaceTB/SmolLM2-135M-Instruct")) as model:
            model.start()
    yield next(folder.rglob("*.gguf"))
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def ollama_host(small_model):
    folder, host = small_model.parent, f"127.0.0.1:{free_port()}"
    files = ["*.json", "vocab.txt", "model.safetensors"]
    huggingface_hub.snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", local_dir=folder / "minilm", allow_patterns=files
    )
    variables = {
        "OLLAMA_HOST": host,
        "HOME": str(folder),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_CONTEXT_LENGTH": "512",
    }
    with running(["ollama", "serve"], f"http://{host}", **variables):
        add_model(host, "small", {small_model.name: small_model}, template=TEMPLATE)
        encoder = [*(folder / "minilm").glob("*.*"), folder / "minilm" / "1_Pooling" / "config.json"]
        add_model(
            host, "all-minilm", {str(f.relative_to(folder / "minilm")): f for f in encoder if f.is_file()}
        )
        yield host


@pytest.fixture
def ollama(ollama_host, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", ollama_host)
    return f"http://{ollama_host}"


@pytest.fixture(scope="module")
def llama_cpp(small_model):
    port = str(free_port())
    options = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--ctx-size",
        "512",
        "--parallel",
        "1",
        "--threads",
        "1",
    ]
    with running(["llama-server", "--model", small_model, *options], f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("mode", ["sync", "stream"])
@pytest.mark.parametrize("protocol", ["chat", "messages"])
@pytest.mark.parametrize("program", ["ollama", "llama_cpp"])
def test_answers_and_their_failures(duck, small_model, request, program, protocol, mode):
    url = request.getfixturevalue(program) + "/v1"
    duck.register({"m": {"url": url, "protocol": protocol, "model": "small", "mode": mode}})
    call = duck.value(f"SELECT ai_invoke('m', {CAPITAL}, instructions => 'Be brief.', {SHORT})")
    assert call["errorMessage"] is None
    assert "Paris" in call["result"] and call["input_tokens"] > 10 and call["output_tokens"] > 1
    assert "cut off" in str(
        duck.error(f"SELECT ai_query('m', {CAPITAL}, modelParameters => {{'max_tokens': 2}})")
    )
    assert "context" in str(duck.error(f"SELECT ai_query('m', {TOO_LONG}, {SHORT})"))
    if (
        protocol == "chat"
    ):  # on the other route both ignore a schema, and this model cannot follow one unaided
        assert duck.value(f"SELECT ai_query('m', 'I love it.', {LABEL}, {SHORT})") in ("positive", "negative")


def test_ollama_by_name_refuses_a_prompt_that_does_not_fit(duck, small_model, ollama):
    duck.register()
    assert "Paris" in duck.value(f"SELECT ai_query('ollama/small', {CAPITAL}, {SHORT})")
    assert "cut off" in str(
        duck.error(f"SELECT ai_query('ollama/small', {CAPITAL}, modelParameters => {{'max_tokens': 2}})")
    )
    # Too few words for the usage to show a cut, and too many tokens for the context.
    dense = "repeat('7', 700)"
    turns = ("user", dense), ("assistant", "'So.'"), ("user", "'Hi'")
    earlier = duck.array(*(duck.struct(role=duck.text(role), content=text) for role, text in turns))
    for request in (TOO_LONG, dense, earlier):
        assert "context length" in str(duck.error(f"SELECT ai_query('ollama/small', {request}, {SHORT})"))
    larger = "modelParameters => {'num_ctx': 1024, 'temperature': 0}"
    assert duck.value(f"SELECT ai_invoke('ollama/small', {dense}, {LABEL}, {larger})")["input_tokens"] > 700
    assert "not found" in str(duck.error("SELECT ai_query('ollama/absent', 'Hi')"))


def test_ollama_embeds_and_cuts_no_text(duck, small_model, ollama):
    duck.register(default_embedding_endpoint="ollama/all-minilm")
    near, far = duck.rows("SELECT ai_similarity('a cat', 'a kitten'), ai_similarity('a cat', 'tax law')")[0]
    assert near > far + 0.3
    duck.table("t", {"q": ["short", "word " * 600]})
    short, long = duck.column("SELECT ai_query('ollama/all-minilm', q, failOnError => false) FROM t")
    assert len(short["result"]) == 384 and "context length" in long["errorMessage"]


def test_one_command_labels_a_file_with_no_settings(small_model, ollama):
    Path("x.csv").write_text("text\nI love it.\nIt broke at once.\n")
    query = f"SELECT ai_query('ollama/small', text, {LABEL}, {SHORT}) AS label FROM 'x.csv'"
    command = [sys.executable, "-m", "aiquery", "sql", query, "--format", "csv"]
    header, *labels = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert (header, len(labels)) == ("label", 2) and set(labels) <= {"positive", "negative"}
