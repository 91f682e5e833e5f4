"""What is particular to Anthropic's Messages protocol."""

import pytest

from tests.providers.test_names import look_up
from tests.stand_ins.providers import events, stream_of

CALL = "SELECT ai_invoke('anthropic/claude-sonnet-4-5', 'Hi'{})"
USE = {"type": "tool_use", "id": "t1", "name": "look_up", "input": {"order": 7}}


def message(reason, *content):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return {
        "content": list(content or [{"type": "text", "text": "Yes"}]),
        "stop_reason": reason,
        "usage": usage,
    }


@pytest.mark.parametrize("mode", ["sync", "stream"])
def test_only_a_finished_answer_is_a_value(duck, providers, mode):
    duck.register({"anthropic/claude-sonnet-4-5": {"mode": mode}})
    for reason, shown in {
        "stop_sequence": "Yes",
        "max_tokens": "cut off",
        "model_context_window_exceeded": "cut off",
        "refusal": "(refusal)",
        "stop": "(stop)",
    }.items():
        reply = message(reason)
        providers.answer = lambda call, reply=reply: (
            stream_of(list(events(reply))) if mode == "stream" else reply
        )
        call = duck.value(CALL.format(""))
        assert shown in (call["result"] or call["errorMessage"])


def test_a_refusal_runs_no_tool(duck, providers):
    providers.answer = lambda call: message("refusal", USE)
    duck.register(tools=[look_up])
    call = duck.value("SELECT ai_invoke('supervisor/anthropic/m', 'Hi', tools => ['look_up'])")
    assert (call["status"], call["tool_calls"], providers.count) == ("failed", [], 1)


def test_a_paused_turn_goes_on_and_all_of_it_counts(duck, providers):
    searching = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    providers.answer = lambda call: message("end_turn") if call.number else message("pause_turn", searching)
    duck.register()
    call = duck.value(CALL.format(""))
    assert (call["result"], call["input_tokens"]) == ("Yes", 20)
    assert providers.received[1].body["messages"][-1] == {"role": "assistant", "content": [searching]}


@pytest.mark.parametrize(
    "ending", [[], [{"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}]]
)
def test_a_stream_that_breaks_is_asked_for_again(duck, providers, ending):
    frames = list(events(message("end_turn")))
    providers.answer = lambda call: stream_of(frames if call.number else frames[:4] + ending)
    duck.register()
    assert duck.value(CALL.format(", modelParameters => {'max_tokens': 30000}"))["result"] == "Yes"
    assert [call.body["stream"] for call in providers.received] == [True, True]


def test_the_options_go_where_the_api_wants_them(duck, providers):
    duck.register()
    thinking = "{'type': 'enabled', 'budget_tokens': 5000}"
    parameters = duck.struct(stop="'END'", thinking=thinking, output_config="{'effort': 'low'}")
    duck.value(
        CALL.format(
            f", instructions => 'Be brief.', actor => 'u7', returnType => 'INT', modelParameters => {parameters}"
        )
    )
    (body,) = (call.body for call in providers.received)
    assert body["system"] == [{"type": "text", "text": "Be brief."}]
    assert (body["stop_sequences"], body["metadata"], body["max_tokens"]) == (
        ["END"],
        {"user_id": "u7"},
        9096,
    )
    assert body["output_config"].keys() == {"effort", "format"}


def test_a_map_is_asked_for_in_the_prompt_and_a_length_is_checked_here(duck, providers):
    providers.answer = lambda call: message("end_turn", {"type": "text", "text": '{"value": {"a": [1, 2]}}'})
    duck.register()
    assert duck.value(CALL.format(", returnType => 'MAP<STRING, INT[]>'"))["result"] == '{"a":[1,2]}'
    assert "output_config" not in providers.received[0].body and "JSON schema" in str(
        providers.received[0].body
    )
    assert "an array of 3" in duck.value(CALL.format(", returnType => 'STRUCT<a: INT[3]>'"))["errorMessage"]
    assert "maxItems" not in str(providers.received[1].body["output_config"])
