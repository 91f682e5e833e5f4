import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from aiquery.datatypes import parse_type
from aiquery.endpoints.embedded import EmbeddedModel
from aiquery.errors import CancelledError, SetupError

pytestmark = pytest.mark.slow

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMIT = "c" * 40


def ask(address, prompt, **options):
    url, key = address
    body = {"messages": [{"role": "user", "content": prompt}], **options}
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.post(f"{url}/chat/completions", json=body, headers=headers, timeout=120, trust_env=False)


def answer(address, prompt, **options):
    return ask(address, prompt, **options).json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def address(cache):
    with closing(EmbeddedModel(SMALL, context_tokens=1024)) as model:
        with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor() as pool:
            patch.setenv("AIQUERY_CACHE_DIR", str(cache))
            [started] = set(pool.map(lambda _: model.start(), range(3)))
        yield started


@pytest.fixture
def gguf_file(address, cache):
    return next(cache.rglob("*.gguf"))


class Hub(BaseHTTPRequestHandler):
    """A stand-in for Hugging Face with the one repository `own/repo`."""

    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if path == "/api/models/own/repo":
            body = json.dumps({"id": "own/repo", "sha": COMMIT}).encode()
        elif path.startswith("/api/models/own/repo/tree/"):
            tree = [{"type": "file", "path": n, "size": len(data), "oid": "0"} for n, data in files.items()]
            body = json.dumps(tree).encode()
        elif name in files:
            body = files[name]
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(name.encode()).hexdigest())
        self.end_headers()
        if self.command == "GET":
            with suppress(OSError):
                self.wfile.write(body[:-1])
                if name:
                    self.server.downloads.append(name)
                    self.server.may_finish.wait()
                self.wfile.write(body[-1:])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.downloads, server.may_finish = {}, [], threading.Event()
        server.may_finish.set()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("AIQUERY_CACHE_DIR", str(tmp_path))
        yield server
        server.may_finish.set()
        server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_converted_model_answers(address):
    assert "Paris" in answer(address, "What is the capital of France?", max_tokens=12)


def test_sampling_is_greedy_by_default(address):
    assert len({answer(address, "Invent a name.", max_tokens=8, cache_prompt=False) for _ in range(3)}) == 1


@pytest.mark.parametrize("ddl", ["ENUM('x','y')", "BOOLEAN[2]", "day DATE, s STRUCT<e: ENUM('x')>"])
def test_our_schemas_are_enforced(address, ddl):
    type_ = parse_type(ddl)
    wire = {"type": "json_schema", "json_schema": type_.json_schema()}
    assert type_.read(answer(address, "When is Christmas?", response_format=wire)) is not None


def test_the_key_is_needed(address):
    assert address[0].startswith("http://127.0.0.1:")
    assert ask((address[0], "wrong"), "Hello").status_code == 401


def test_a_long_prompt_is_refused_and_not_cut(address):
    reply = ask(address, "word " * 1100)
    assert reply.status_code == 400
    assert "context" in reply.text


@pytest.mark.parametrize(("options", "tokens"), [({}, 512), ({"max_tokens": 520}, 520)])
def test_rambling_ends(address, options, tokens):
    reply = ask(address, "Tell a story.", ignore_eos=True, **options).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", tokens)


def test_it_is_silent_survives_ctrl_c_and_dies_with_its_process(gguf_file):
    script = """
import json, signal, sys, time
from aiquery.endpoints.embedded import EmbeddedModel
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
model = EmbeddedModel(sys.argv[1], context_tokens=256)
print(json.dumps(model.start()), flush=True)
time.sleep(100)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, gguf_file], start_new_session=True, **pipes) as user:
        try:
            started = json.loads(user.stdout.readline())
            [server] = psutil.Process(user.pid).children()
            assert started[1] not in str([server.cmdline(), server.environ()])
            os.killpg(user.pid, signal.SIGINT)
            assert user.stdout.readline() == b"interrupted\n"
            assert ask(started, "Hello", max_tokens=1).status_code == 200
        finally:
            user.kill()
        assert user.communicate() == (b"", b"")
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)


def test_two_starts_share_one_download_and_then_need_no_hub(gguf_file, hub, capfd):
    hub.files = {"m-Q8_0.gguf": b"", "mmproj-Q4_K_M.gguf": b"", "m-q4_k_m.gguf": gguf_file.read_bytes()}
    models = [EmbeddedModel("own/repo", context_tokens=256) for _ in range(2)]
    with closing(models[0]), closing(models[1]), ThreadPoolExecutor() as pool:
        first, _ = pool.map(EmbeddedModel.start, models)
        assert hub.downloads == ["m-q4_k_m.gguf"]
        out, err = capfd.readouterr()
        assert out == "" and "(144.8 MB)" in err and "\x1b" not in err
        models[0].close()
        with pytest.raises(httpx.ConnectError):
            ask(first, "Hello")
        hub.files = None  # any request now fails
        assert ask(models[0].start(), "Hello", max_tokens=1).status_code == 200


def test_a_download_stopped_half_way_is_not_taken_for_a_model(gguf_file, hub):
    hub.files = {"m.gguf": gguf_file.read_bytes()}
    hub.may_finish.clear()
    with closing(EmbeddedModel("own/repo", context_tokens=256)) as model, ThreadPoolExecutor() as pool:
        starting = pool.submit(model.start)
        wait_until(lambda: hub.downloads)
        model.close()
        with pytest.raises(CancelledError):
            starting.result()
        hub.may_finish.set()
        assert ask(model.start(), "Hello", max_tokens=1).status_code == 200


PARTS = ["big/m-F16-00001-of-00002.gguf", "big/m-F16-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("name", "downloads", "message"),
    [
        ("own/repo:f16", PARTS, "not a GGUF file"),
        ("own/repo/m-BF16.gguf", ["m-BF16.gguf"], "not a GGUF file"),
        ("own/repo:Q2_K", [], "no GGUF files that match Q2_K.*m-BF16.gguf"),
        ("own/absent", [], "no model 'own/absent'"),
        ("models/absent.gguf", [], "no model file"),
    ],
)
def test_a_name_picks_its_files_and_junk_is_not_cached(hub, tmp_path, name, downloads, message):
    hub.files = dict.fromkeys([*PARTS, "m-BF16.gguf"], b"<html>")
    with pytest.raises(SetupError, match=message):
        EmbeddedModel(name).start()
    assert hub.downloads == downloads
    assert not list(tmp_path.rglob("*.gguf"))


def test_what_cannot_be_converted_is_refused_before_its_weights(hub):
    hub.files = {"config.json": b'{"rope_scaling": {"factor": 8}}', "model.safetensors": b"weights"}
    with pytest.raises(SetupError, match="cannot be converted: its rope_scaling"):
        EmbeddedModel("own/repo").start()
    assert hub.downloads == ["config.json"]


def test_offline_is_a_setup_error(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(SetupError, match="not cached and could not be downloaded"):
        EmbeddedModel("own/repo").start()


def test_a_damaged_file_is_a_setup_error(gguf_file, tmp_path, capfd):
    (tmp_path / "cut.gguf").write_bytes(gguf_file.read_bytes()[:5_000_000])
    with pytest.raises(SetupError, match=r"cut\.gguf' could not be loaded"):
        EmbeddedModel(str(tmp_path / "cut.gguf")).start()
    assert capfd.readouterr() == ("", "")


def test_sql_gets_structured_output_from_the_model(engine, gguf_file):
    engine.register(local_model=str(gguf_file), local_context_tokens=512)
    engine.table("t", {"q": ["What is the capital of France?", "What is the capital of Italy?"]})
    kind = engine.text("STRUCT<city: ENUM('Paris', 'Rome') NOT NULL>")
    answers = engine.column(
        f"SELECT ai_query('local', q, {kind}, modelParameters => '{{\"max_tokens\": 60}}') FROM t"
    )
    assert answers == [{"city": "Paris"}, {"city": "Rome"}]
