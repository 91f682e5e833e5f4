"""Limits and waits that a server announces. How close a job comes to its ideal time is in the benchmarks."""

import socket

import psutil
import pytest

from tests.stand_ins.announcing import Announced
from tests.stand_ins.counting import echo, status

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "limit",
    [
        {"limit": 3000, "burst": 20},
        {"limit": 3000, "burst": 20, "honest": False},
        {"limit": 3000, "burst": 20, "header": "anthropic-ratelimit-requests-{}"},
        {"limit": 3_000_000, "burst": 20_000, "header": "x-ratelimit-{}-tokens", "cost": lambda call: 1000},
    ],
    ids=["requests", "a second's share", "anthropic", "tokens"],
)
def test_a_job_keeps_to_the_announced_rate(duck, server, limit):
    server.answer = Announced(**limit)
    duck.register()
    duck.questions(250)
    query = "SELECT ai_query('model', q, modelParameters => {'max_tokens': 1000}) FROM t"
    assert duck.column(query) == ["Yes"] * 250
    assert server.answer.refused < 20


@pytest.mark.parametrize(
    "refusal",
    [
        lambda: status(429, retry_after_ms=700, Retry_After=3000),
        lambda: status(429, [{"error": {"message": "Quota", "details": [{"retryDelay": "0.7s"}]}}]),
    ],
    ids=["retry-after-ms", "retryDelay"],
)
def test_a_wait_in_a_providers_own_form_is_obeyed(duck, server, refusal):
    server.answer = lambda call: echo(call) if call.number else refusal()
    duck.register()
    assert duck.value("SELECT ai_query('model', 'Hi')") == "echo: Hi"
    assert server.received[1].time - server.received[0].time >= 0.7


@pytest.mark.parametrize("value", ["-1", "0", "NaN", "1e999", "", "many"])
def test_limits_that_make_no_sense_are_ignored(duck, server, value):
    headers = {f"x-ratelimit-{name}-requests": value for name in ("limit", "remaining", "reset")}
    server.answer = lambda call: status(200, {"choices": [{"message": {"content": "Yes"}}]}, **headers)
    duck.register(max_concurrency=2)
    duck.questions(20)
    assert duck.column("SELECT ai_query('model', q) FROM t") == ["Yes"] * 20


def test_a_silent_call_has_tcp_keep_alive(duck, server):
    def answer(call):
        port = call.request.transport.get_extra_info("peername")[1]
        (ours,) = (c for c in psutil.Process().net_connections("tcp") if c.laddr.port == port)
        with socket.fromfd(ours.fd, ours.family, ours.type) as client:
            options = (socket.SOL_SOCKET, socket.SO_KEEPALIVE), (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)
            return str([client.getsockopt(*option) for option in options])

    server.answer = answer
    duck.register()
    assert duck.value("SELECT ai_query('model', 'Hi')") == "[1, 60]"
