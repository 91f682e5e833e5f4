"""Long-running responses, against the stand-in."""

import pytest
from aiohttp import web

from tests.stand_ins.long_running import TRACE_ID, LongRunningServer

both_modes = pytest.mark.parametrize("mode", ["stream", "background"])
SSE = "text/event-stream"
SEARCH = [{"name": "search", "arguments": "{}", "output": "found"}]


def test_a_background_run_is_polled_to_its_end(engine, long_running):
    long_running.delay = 0.2
    engine.register({"agent": long_running.endpoint | {"mode": "background"}})
    call = engine.value("SELECT ai_invoke('agent', 'hi')")
    assert (call["result"], call["tool_calls"], call["agent_trace_id"]) == ("echo: hi", SEARCH, TRACE_ID)
    assert len(long_running.runs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("streams_at_once", [True, False])
def test_a_stream_goes_on_past_the_time_limit_and_repeats_nothing(duck, streams_at_once):
    with LongRunningServer(delay=0.6, time_limit=0.05) as server:
        server.streams_at_once = streams_at_once
        duck.register({"agent": server.endpoint | {"mode": "stream"}}, max_attempts=3)
        call = duck.value("SELECT ai_invoke('agent', 'hi')")
    assert (call["result"], call["tool_calls"]) == ("echo: hi", SEARCH)
    assert (call["custom_outputs"], call["agent_trace_id"]) == ('{"length":2}', TRACE_ID)
    assert len(server.runs) == 1
    assert any(path.endswith("?stream=true&starting_after=0") for _, path in server.requests)


@pytest.mark.parametrize("frames", [lambda: web.Response(status=400), lambda: web.Response(content_type=SSE)])
def test_a_run_whose_frames_cannot_be_had_is_polled(duck, long_running, frames):
    long_running.delay, long_running.streams_at_once = 0.1, False
    long_running.check_token = lambda request: frames() if request.query else None
    duck.register({"agent": long_running.endpoint | {"mode": "stream"}})
    assert duck.value("SELECT ai_query('agent', 'hi')") == "echo: hi"
    assert len(long_running.runs) == 1


@pytest.mark.slow
@both_modes
def test_a_cut_gives_the_right_answer_or_an_error_and_never_a_second_run(duck, mode):
    with LongRunningServer(delay=0.02, cut_share=0.2, seed=3) as server:
        duck.register({"agent": server.endpoint | {"mode": mode}})
        duck.questions(300)
        rows = duck.rows("SELECT q, ai_invoke('agent', q) FROM t")
    answered = [(q, call) for q, call in rows if call["status"] == "completed"]
    assert all((call["result"], call["tool_calls"]) == (f"echo: {q}", SEARCH) for q, call in answered)
    assert any(call["attempts"] > 1 for _, call in answered)
    # Only a cut before the run's id has arrived cannot be mended.
    assert all("may have run" in call["errorMessage"] for _, call in rows if call["status"] != "completed")
    asked = [run.body["input"][0]["content"] for run in server.runs.values()]
    assert len(asked) == len(set(asked))


@both_modes
def test_a_failed_run_fails_its_row_with_the_cause(duck, long_running, mode):
    long_running.failure = "the index is gone"
    duck.register({"agent": long_running.endpoint | {"mode": mode}})
    call = duck.value("SELECT ai_invoke('agent', 'hi')")
    assert (call["result"], call["status"]) == (None, "failed")
    assert call["errorMessage"].endswith("the index is gone")
    assert len(long_running.runs) == 1


def test_an_oauth_error_keeps_its_whole_address(engine, long_running):
    message = "Sign in at https://example.com/" + "x" * 600
    long_running.failure = {"code": "oauth", "message": message}
    engine.register({mode: long_running.endpoint | {"mode": mode} for mode in ("stream", "background")})
    for call in engine.rows("SELECT ai_invoke('stream', 'hi'), ai_invoke('background', 'hi')")[0]:
        assert (call["result"], call["status"]) == (None, "failed")
        assert call["errorMessage"].endswith(f"oauth: {message}")


def test_a_response_that_the_server_has_forgotten_is_not_sent_again(duck, long_running):
    long_running.check_token = lambda request: long_running.runs.clear()
    duck.register({"agent": long_running.endpoint | {"mode": "background"}})
    assert "no longer knows" in duck.value("SELECT ai_invoke('agent', 'hi').errorMessage")
    assert [method for method, _ in long_running.requests] == ["POST", "GET"]
