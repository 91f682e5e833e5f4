"""MLflow's real AgentServer and scoring server, in one process that prints its address.

/app is an AgentServer. /responses-agent, /chat-agent, /chat-model, /price and /double are scoring servers.
"""

import json
import os
import socket
import sys
import threading
import uuid

import mlflow
import pandas as pd
import uvicorn
from mlflow.genai.agent_server import AgentServer, invoke, stream
from mlflow.models import infer_signature
from mlflow.pyfunc import ChatAgent, ChatModel, PythonModel, ResponsesAgent, scoring_server
from mlflow.pyfunc.context import Context, set_prediction_context
from mlflow.tracing.export.inference_table import pop_trace
from mlflow.types.agent import ChatAgentMessage, ChatAgentResponse
from mlflow.types.llm import ChatChoice, ChatCompletionResponse, ChatMessage
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

received = []


def weather(city):
    with mlflow.start_span("weather", span_type="TOOL") as span:
        span.set_inputs({"city": city})
        return "sunny"


def respond(request):
    """The question decides what the agent does."""
    items = [item.model_dump(exclude_none=True) for item in request.input]
    question = [item for item in items if item.get("role") == "user"][-1]["content"]
    earlier, text = [], f"echo: {question}"
    if question == "fail":
        raise RuntimeError("the index is gone")
    if question == "refund" and items[-1]["type"] != "mcp_approval_response":
        asked = {"id": "a1", "name": "refund", "server_label": "shop", "arguments": '{"order": 7}'}
        return {"output": [{"type": "mcp_approval_request", **asked}]}
    if question == "refund":
        text = "refunded" if items[-1]["approve"] else "not refunded"
        earlier = [ResponsesAgent.create_function_call_output_item("a1", text)]
    elif question == "weather":
        earlier = [
            ResponsesAgent.create_text_output_item("Let me look.", "m0"),
            ResponsesAgent.create_function_call_item("f1", "c1", "weather", '{"city": "Oslo"}'),
            ResponsesAgent.create_function_call_output_item("c1", weather("Oslo")),
        ]
    elif question == "history":
        text = "|".join(f"{item['role']}:{item['content']}" for item in items)
    elif question.startswith("say:"):
        text = question.removeprefix("say:")
    seen = {"inputs": request.custom_inputs, "context": request.context and request.context.model_dump()}
    return {"output": [*earlier, ResponsesAgent.create_text_output_item(text, "m1")], "custom_outputs": seen}


@invoke()
def answer(request):
    return respond(request)


@stream()
async def answer_in_frames(request):
    yield ResponsesAgent.create_text_delta("Hm", "m1")
    response = respond(request)
    for item in response["output"]:
        yield {
            "type": "response.output_item.done",
            "item": item,
            "custom_outputs": response.get("custom_outputs"),
        }


class Responder(ResponsesAgent):
    def predict(self, request):
        return respond(request)


class Chatter(ChatAgent):
    def predict(self, messages, context=None, custom_inputs=None):
        call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
        said = [
            ChatAgentMessage(id="1", role="assistant", content="Let me look.", tool_calls=[call]),
            ChatAgentMessage(id="2", role="tool", content="sunny", name="weather", tool_call_id="c1"),
            ChatAgentMessage(id="3", role="assistant", content=f"echo: {messages[-1].content}"),
        ]
        seen = {"inputs": custom_inputs, "context": context and context.model_dump()}
        return ChatAgentResponse(messages=said, custom_outputs=seen)


class Completer(ChatModel):
    def predict(self, context, messages, params):
        message = ChatMessage(role="assistant", content=f"echo: {messages[-1].content}")
        return ChatCompletionResponse(
            [ChatChoice(message=message)], custom_outputs={"inputs": params.custom_inputs}
        )


class Price(PythonModel):
    def predict(self, context, model_input, params=None):
        if (model_input["size"] < 0).any():
            raise ValueError("a size is negative")
        price = model_input["size"] * model_input["rooms"] * params["factor"]
        return pd.DataFrame({"price": price, "band": ["high" if p > 100 else "low" for p in price]})


class Double(PythonModel):
    def predict(self, context, model_input, params=None):
        values = model_input["x"] if isinstance(model_input, pd.DataFrame) else model_input
        return [float("nan") if value == 13 else 2.0 * value for value in values]


def scored(name, model, **options):
    mlflow.pyfunc.save_model(name, python_model=model, pip_requirements=[], **options)
    return Mount(f"/{name}", scoring_server.init(mlflow.pyfunc.load_model(name)))


def as_model_serving(app):
    """Counts requests, and returns MLflow's own trace where `databricks_options` asks, as Model Serving does."""

    async def serve(scope, receive, send):
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        request_id, chunks, reply = uuid.uuid4().hex, [], []

        async def recording_receive():
            message = await receive()
            chunks.append(message.get("body", b""))
            if message["type"] == "http.request" and not message.get("more_body"):
                received.append({"path": scope["path"], "body": json.loads(b"".join(chunks))})
            return message

        async def holding_send(message):
            await send(message) if b'"return_trace"' not in b"".join(chunks) else reply.append(message)

        with set_prediction_context(Context(request_id=request_id)):
            await app(scope, recording_receive, holding_send)
        if reply:
            body = json.loads(b"".join(message.get("body", b"") for message in reply))
            body["databricks_output"] = {"trace": pop_trace(request_id)}
            await Response(json.dumps(body), reply[0]["status"], media_type="application/json")(
                scope, receive, send
            )

    return serve


def take_received(request):
    taken, received[:] = list(received), []
    return JSONResponse(taken)


def exit_with_parent():
    sys.stdin.read()
    os._exit(0)


def main():
    threading.Thread(target=exit_with_parent, daemon=True).start()
    features = pd.DataFrame({"size": [1.5], "rooms": [2]})
    routes = [
        Route("/received", take_received),
        Mount("/app", AgentServer("ResponsesAgent").app),
        scored("responses-agent", Responder()),
        scored("chat-agent", Chatter()),
        scored("chat-model", Completer()),
        scored("price", Price(), signature=infer_signature(features, params={"factor": 1})),
        scored("double", Double()),
    ]
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    config = uvicorn.Config(
        as_model_serving(Starlette(routes=routes)), log_level="warning", interface="asgi3"
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main()
