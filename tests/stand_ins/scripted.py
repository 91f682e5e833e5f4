"""A model that makes the tool calls which the user's message lists, and refuses a malformed history."""

import json

from tests.stand_ins.counting import chat_reply, responses_reply, status


def script(*turns):
    """A turn is a list of (tool, arguments). After the last, the model answers with all outputs, joined by |."""
    return json.dumps(turns)


def hosted(kind, key, **more):
    field = {"genie_space": "space_id", "knowledge_assistant": "knowledge_assistant_id"}.get(kind, "name")
    return {"type": kind, kind: {field: key, **more}}


def ask(engine, question, tools, function="ai_query", endpoint="supervisor/model", options=""):
    """One row's result. `question` is text, not SQL."""
    arguments = f"'{endpoint}', {engine.text(question)}, tools => {engine.text(json.dumps(tools))}"
    return engine.value(f"SELECT {function}({arguments}{options and ', ' + options})")


def invoke(engine, question, tools, **more):
    return ask(engine, question, tools, "ai_invoke", **more)


def resuming(engine, paused, decision="approve"):
    return f"resume => {engine.struct(decision=engine.text(decision), raw=engine.text(paused['raw']))}"


def shown_tools(call):
    """What the model was shown, by name."""
    return {tool["name"]: tool for tool in (t.get("function", t) for t in call.body.get("tools", ()))}


def scripted(call):
    is_chat = "messages" in call.body
    items = call.body["messages" if is_chat else "input"]
    try:
        outputs = (_chat_outputs if is_chat else _responses_outputs)(items)
        assert all(("function" in tool) == is_chat for tool in call.body.get("tools", ()))
        assert call.body.get("tools") != []
    except (AssertionError, KeyError, ValueError) as error:
        return status(400, {"error": {"message": f"malformed request: {error!r}"}})
    question = next(item["content"] for item in items if item.get("role") == "user")
    question = question if isinstance(question, str) else question[0]["text"]
    if not question.startswith("[["):
        return f"echo: {question}"
    done = len(outputs)
    for turn in json.loads(question):
        if done == 0:
            return _calling(turn, is_chat)
        done -= len(turn)
    return "|".join(outputs)


def _calling(turn, is_chat):
    """The ids start again in each turn, as some servers' do."""
    calls = {
        f"call_{number}": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)}
        for number, (name, given) in enumerate(turn)
    }
    if is_chat:
        tool_calls = [{"id": key, "type": "function", "function": call} for key, call in calls.items()]
        return chat_reply(None, "tool_calls", tool_calls=tool_calls)
    items = [{"type": "function_call", "call_id": key, **call} for key, call in calls.items()]
    return responses_reply("") | {"output": items}


def _chat_outputs(messages):
    outputs, waiting = {}, []
    for message in messages:
        assert "type" not in message
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0) and message["tool_call_id"] not in outputs
            outputs[message["tool_call_id"]] = message["content"]
            continue
        assert not waiting
        assert not isinstance(message["content"], list) or all(
            p["type"] == "text" for p in message["content"]
        )
        for call in message.get("tool_calls", ()):
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            waiting.append(call["id"])
    assert not waiting
    return list(outputs.values())


def _responses_outputs(items):
    outputs = {}
    for item in items:
        assert item.get("type", "message") in (
            "message",
            "reasoning",
            "function_call",
            "function_call_output",
        )
        if item.get("type") == "function_call":
            assert item["call_id"] not in outputs and isinstance(json.loads(item["arguments"]), dict)
            outputs[item["call_id"]] = None
        elif item.get("type") == "function_call_output":
            assert outputs[item["call_id"]] is None
            outputs[item["call_id"]] = item["output"]
    assert None not in outputs.values()
    return list(outputs.values())
