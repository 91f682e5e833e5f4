import email.utils
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from tests.tracing_tables_package.samples import SUPPORT, call, span
from tracing_tables import OtlpExporter, TraceWriter, otlp, read_traces

pytestmark = pytest.mark.slow


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        self.server.requests.append((self.path, self.headers))
        self.server.may_answer.wait()
        code = self.server.statuses.pop(0) if self.server.statuses else 200
        if code == "hang up":
            return
        self.send_response(503 if time.time() < self.server.busy_until else code)
        self.send_header("Retry-After", self.server.retry_after)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(self.server.reply)

    do_GET = do_POST


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies, server.statuses, server.may_answer = [], [], threading.Event()
        server.reply, server.retry_after, server.busy_until = b"", "", 0
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def export(warehouse, records, *arguments, **options):
    errors = []
    with TraceWriter(warehouse, SUPPORT, OtlpExporter(*arguments, **options), errors.append) as writer:
        writer.append(records)
    assert records[0].trace_id in read_traces(warehouse, [records[0].trace_id])
    return "\n".join(errors)


def received(collector):
    requests = map(ExportTraceServiceRequest.FromString, collector.bodies)
    return [span for request in requests for span in request.resource_spans[0].scope_spans[0].spans]


def large_spans():
    """Enough for two requests."""
    return [span({"text": "x" * 900_000}) for _ in range(12)]


def test_any_trace_arrives_whole(collector, tmp_path, odd_spans):
    assert not export(tmp_path, odd_spans, collector.url)
    assert [span.span_id.hex() for span in received(collector)] == [span.span_id for span in odd_spans]


@given(st.binary(max_size=8), st.sampled_from([b"", b"\n\x02\x08"]))
def test_any_receipt_gives_a_count(rest, start):
    assert 0 <= otlp.rejected_spans(start + rest, 5) <= 5


def test_a_collector_on_this_machine_is_not_reached_through_a_proxy(collector, server, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    assert not export(tmp_path, call(), collector.url)
    assert len(received(collector)) == 2


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_any_other_collector_is_reached_through_the_proxy(collector, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr("tracing_tables.export.is_loopback", lambda host: False)
    monkeypatch.setenv("http_proxy", f"{scheme}127.0.0.1:{collector.server_port}")
    monkeypatch.setenv("no_proxy", "")
    assert not export(tmp_path, call(), collector.url)
    assert [path for path, _ in collector.requests] == [collector.url]  # only a proxy gets the whole address


def test_no_password_is_taken_from_netrc_and_no_address_is_logged(collector, tmp_path, monkeypatch, caplog):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    caplog.set_level(logging.INFO)
    assert not export(tmp_path, call(), f"{collector.url}?key=secret", lambda: {"content-type": "text/plain"})
    ((_, headers),) = collector.requests
    assert "Authorization" not in headers and headers.get_all("Content-Type") == ["application/x-protobuf"]
    assert "secret" not in caplog.text


def test_a_web_page_is_no_receipt(collector, tmp_path):
    collector.reply = b"\n<!DOCTYPE html><p>Sign in"
    errors = export(tmp_path, call(), collector.url)
    assert "web page" in errors and "2 of 2 spans" in errors


@pytest.mark.parametrize(("rejected", "missing"), [(1, "1 of 2"), (99, "2 of 2"), (-1, "")])
def test_rejected_spans_are_counted(collector, tmp_path, rejected, missing):
    collector.reply = ExportTraceServiceResponse(
        partial_success={"rejected_spans": rejected}
    ).SerializeToString()
    last_report = export(tmp_path, call(), collector.url).rpartition("\n")[2]
    assert last_report.partition(" spans were not")[0] == missing


def test_a_garbled_reply_neither_repeats_a_request_nor_drops_the_next(collector, tmp_path):
    collector.statuses = [9999]
    assert "9 of 12 spans" in export(tmp_path, large_spans(), collector.url)
    assert len(received(collector)) == 12


def test_requests_are_split_and_retried(collector, tmp_path):
    collector.statuses = [503]
    assert not export(tmp_path, large_spans(), collector.url)
    del collector.bodies[0]
    assert len(received(collector)) == 12
    assert max(map(len, collector.bodies)) < 9 * 2**20


@pytest.mark.parametrize("status", [429, 502, 504, "hang up"])
def test_what_the_specification_calls_retryable_is_sent_again(collector, tmp_path, status):
    collector.statuses, collector.retry_after = [status], "soon"
    assert not export(tmp_path, call(), collector.url)
    assert len(collector.bodies) == 2 and len(set(collector.bodies)) == 1


@pytest.mark.parametrize("as_date", [False, True])
def test_nothing_is_sent_before_the_time_that_the_collector_names(collector, tmp_path, as_date):
    collector.busy_until = int(time.time()) + 2
    collector.retry_after = email.utils.formatdate(collector.busy_until + 1, usegmt=True) if as_date else "2"
    assert not export(tmp_path, call(), collector.url)
    assert len(collector.bodies) <= 2


def test_a_collector_is_waited_for_while_the_exporter_is_open(collector, tmp_path, monkeypatch):
    monkeypatch.setattr("tracing_tables.export.random.uniform", lambda low, high: 0.001)
    collector.statuses, errors = [502] * 8, []
    with TraceWriter(tmp_path, SUPPORT, OtlpExporter(collector.url), errors.append) as writer:
        writer.append(call())
        while len(collector.bodies) < 9 and not errors:
            time.sleep(0.01)
    assert not errors


def test_closing_does_not_wait_for_a_time_beyond_its_own(collector, tmp_path):
    collector.statuses, collector.retry_after = [429], "1e99"
    errors = export(tmp_path, large_spans(), collector.url)
    assert "HTTP 429" in errors and "12 of 12 spans" in errors and "after closing" not in errors
    assert len(collector.bodies) == 1


@pytest.mark.parametrize("status", [302, 307, 401, 500])
def test_a_refusal_is_reported_and_not_followed(collector, tmp_path, status):
    collector.statuses = [status]
    errors = export(tmp_path, call(), collector.url, lambda: {"Authorization": "Bearer secret"})
    assert f"HTTP {status}" in errors and "2 of 2 spans" in errors and "secret" not in errors
    assert len(collector.bodies) == 1


def test_a_bad_header_is_not_quoted(collector, tmp_path):
    errors = export(tmp_path, call(), collector.url, lambda: {"Authorization": "secret\nline"})
    assert "2 of 2 spans" in errors and "secret" not in errors


def test_closing_gives_up_on_a_silent_collector(collector, tmp_path):
    collector.may_answer.clear()
    assert "2 of 2 spans" in export(tmp_path, call(), collector.url, drain_seconds=0.2)
