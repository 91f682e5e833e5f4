"""The hosted providers on one loopback server, each under `/<prefix>`. It refuses what they are known to refuse.

The fields that a request may have come from each provider's own SDK. It keeps a prompt cache, and a bill.
"""

import dataclasses
import functools
import json
import re
from decimal import Decimal

import genai_prices
from aiohttp import web

from tests.manual import fitting
from tests.stand_ins.counting import CountingServer, status, vector_of


@dataclasses.dataclass
class Host:
    address_variable: str
    key_variable: str
    given: str
    """What follows the server's address in that variable."""
    path: str
    model: str
    price_list: str | None


HOSTS = {
    "openai": Host("OPENAI_BASE_URL", "OPENAI_API_KEY", "/v1", "/v1", "gpt-4o-mini", "openai"),
    "azure": Host("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY", "/", "/openai/v1", "gpt-4o-mini", "azure"),
    "anthropic": Host("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "", "/v1", "claude-sonnet-4-5", "anthropic"),
    "gemini": Host(
        "GOOGLE_GEMINI_BASE_URL", "GEMINI_API_KEY", "", "/v1beta/openai", "gemini-2.5-pro", "google"
    ),
    "bedrock": Host(
        "AWS_BEDROCK_BASE_URL",
        "AWS_BEARER_TOKEN_BEDROCK",
        "/openai/v1",
        "/openai/v1",
        "openai.gpt-oss-120b-1:0",
        "aws",
    ),
    "openrouter": Host(
        "OPENROUTER_API_BASE", "OPENROUTER_API_KEY", "/api/v1", "/api/v1", "openai/gpt-4o-mini", "openrouter"
    ),
    "groq": Host("GROQ_BASE_URL", "GROQ_API_KEY", "", "/openai/v1", "llama-3.1-8b-instant", "groq"),
    "mistral": Host("MISTRAL_API_BASE", "MISTRAL_API_KEY", "/v1", "/v1", "mistral-small-latest", "mistral"),
    "deepseek": Host("DEEPSEEK_API_BASE", "DEEPSEEK_API_KEY", "", "", "deepseek-chat", "deepseek"),
    "vllm": Host("VLLM_BASE_URL", "VLLM_API_KEY", "/v1", "/v1", "my/model", None),
}
THINKING_TOKENS = 1000
REASONING = {
    "deepseek": {"reasoning_content": "Let me see."},
    "openrouter": {
        "reasoning_details": [{"type": "reasoning.text", "index": 0, "text": "Hm, so.", "signature": "s1"}]
    },
}
SIGNATURE = {"extra_content": {"google": {"thought_signature": "s2"}}}
THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": "s3"}


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


def key_of(prefix):
    return f"key-of-{prefix}-0123456789"


@functools.cache
def known_fields(prefix):
    if prefix == "anthropic":
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Fields
    elif prefix == "groq":
        from groq.types.chat.completion_create_params import CompletionCreateParams as Fields
    elif prefix == "mistral":
        from mistralai.client.models import ChatCompletionRequestTypedDict as Fields
    else:
        from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Fields
    return {
        *Fields.__annotations__,
        *{"openrouter": ["provider"], "groq": ["stream_options"]}.get(prefix, ()),
    }


def nodes(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from nodes(inner)


def blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content):
    return "".join(block.get("text", "") for block in blocks(content))


def stream_of(frames):
    lines = (
        f"event: {frame.get('type')}\n" * ("type" in frame) + f"data: {json.dumps(frame)}\n\n"
        for frame in frames
    )
    ending = "" if "type" in frames[0] else "data: [DONE]\n\n"
    return web.Response(text="".join(lines) + ending, content_type="text/event-stream")


class Providers(CountingServer):
    """A model that echoes, fills the schema that it is shown, and calls the first tool that it is offered."""

    def __init__(self):
        super().__init__()
        self.answer = self.respond
        self.bill = Decimal(0)
        self.refusals = []
        self.cache_writes = 0
        self._cached_since = {}

    def address(self, prefix):
        return f"{self.url}/{prefix}{HOSTS[prefix].given}"

    def sign_in(self, monkeypatch):
        for name in ("GOOGLE_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
            monkeypatch.delenv(name)
        for prefix, host in HOSTS.items():
            monkeypatch.setenv(host.address_variable, self.address(prefix))
            monkeypatch.setenv(host.key_variable, key_of(prefix))

    def respond(self, call):
        prefix = call.path.split("/")[1]
        route = call.path.removeprefix(f"/{prefix}{HOSTS[prefix].path}")
        if call.headers.get("Authorization") != f"Bearer {key_of(prefix)}":
            return status(401, {"error": {"message": "Incorrect API key provided."}})
        if route not in (["/messages"] if prefix == "anthropic" else ["/chat/completions", "/embeddings"]):
            return status(404, {"error": {"message": "No such route."}})
        try:
            if route == "/embeddings":
                return self._embeddings(prefix, call.body)
            unknown = ", ".join(call.body.keys() - known_fields(prefix))
            require(not unknown, f"Extra inputs are not permitted: {unknown}")
            parts = [part for message in call.body["messages"] for part in blocks(message.get("content"))]
            require(not any(None in part.values() for part in parts), "Invalid content part.")
            return self._messages(call) if prefix == "anthropic" else self._chat(prefix, call)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            body = {"type": "error", "error": {"type": "invalid_request_error", "message": str(refusal)}}
            return status(422 if prefix == "mistral" else 400, [body] if prefix == "gemini" else body)

    def _charge(self, prefix, model, tier=None, **usage):
        if price_list := HOSTS[prefix].price_list:
            price = genai_prices.calc_price(
                genai_prices.Usage(**usage),
                model,
                provider_id=price_list,
                price_context=tier and {"service_tier": tier},
            )
            self.bill += price.total_price

    def _cache(self, call, start):
        """The tokens that are read, and those that are written. An entry serves only requests that came later."""
        if len(start) < 2048:
            return 0, 0
        key = call.path, call.body["model"], start
        if self._cached_since.setdefault(key, self.count) <= call.number:
            return len(start) // 4, 0
        self.cache_writes += 1
        return 0, len(start) // 4

    def _embeddings(self, prefix, body):
        texts = blocks(body["input"]) if isinstance(body["input"], list) else [body["input"]]
        require(
            len(texts) <= (100 if prefix == "gemini" else 2048), "at most 100 requests can be in one batch"
        )
        data = [
            {"object": "embedding", "index": i, "embedding": vector_of(text)} for i, text in enumerate(texts)
        ]
        if prefix == "gemini":
            del data[0]["index"]
        tokens = sum(map(len, texts))
        if prefix == "openai":
            self._charge(prefix, body["model"], input_tokens=tokens)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"id": "e1", "object": "list", "model": body["model"], "data": data, "usage": usage}

    def _says(self, schema, system, messages):
        if shown := re.search(r"JSON schema: (.*)", system):
            schema = json.loads(shown[1])
        return json.dumps(fitting(schema)) if schema else f"echo: {text_of(messages[-1]['content'])[-20:]}"

    def _chat(self, prefix, call):
        body, messages, model = call.body, call.body["messages"], call.body["model"]
        asked = body.get("response_format") or {}
        envelope = asked.get("json_schema") or {}
        require(
            not (envelope and prefix in ("deepseek", "groq")), "This response_format type is unavailable now"
        )
        require(
            asked.get("type") != "json_object" or "json" in str(messages).lower(), "Say JSON in the prompt."
        )
        for labels in (node["enum"] for node in nodes(envelope) if envelope.get("strict") and "enum" in node):
            require(
                len(labels) <= 250 or len("".join(labels)) <= 15_000, "Invalid schema for response_format."
            )
        require(
            not ("max_tokens" in body and re.match(r"o\d|gpt-5", model)),
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        )
        is_explicit = "prompt_cache_options" in body
        require(not is_explicit or model == "gpt-5.6", "Unknown parameter: 'prompt_cache_options'.")

        system = "".join(text_of(message["content"]) for message in messages if message["role"] == "system")
        message = {"role": "assistant", "content": self._says(envelope.get("schema"), system, messages)}
        signature = SIGNATURE if prefix == "gemini" else {}
        if messages[-1]["role"] == "tool":
            asking = messages[-2]
            require(REASONING.get(prefix, {}).items() <= asking.items(), "The reasoning must be passed back.")
            require(signature.items() <= asking["tool_calls"][0].items(), "A thought_signature is missing.")
        elif body.get("tools"):
            function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"order": 7}'}
            calls = [{"id": "call_1", "type": "function", "function": function, **signature}]
            message = {"role": "assistant", "content": None, "tool_calls": calls, **REASONING.get(prefix, {})}

        prompt = "".join(text_of(message.get("content")) for message in messages)
        if model == "gpt-5.6":
            read, written = self._cache(
                call, marked(messages, "prompt_cache_breakpoint") if is_explicit else prompt
            )
        else:
            read, written = self._cache(call, system)[0], 0
        tokens, said = len(prompt) // 4 + 8, 5 + THINKING_TOKENS * (prefix == "gemini")
        tier = body.get("service_tier")
        counts = {"cache_read_tokens": read, "cache_write_tokens": written}
        self._charge(prefix, model, tier, input_tokens=tokens, output_tokens=said, **counts)
        usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + said}
        usage["prompt_tokens_details"] = {"cached_tokens": read, "cache_write_tokens": written}
        reason = "tool_calls" if "tool_calls" in message else "stop"
        whole = {"id": "c1", "created": 1, "model": model, **({"service_tier": tier} if tier else {})}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": reason}
            return whole | {"object": "chat.completion", "choices": [choice], "usage": usage}
        whole["object"] = "chat.completion.chunk"
        chunks = [
            whole | {"choices": [{"index": 0, "delta": d, "finish_reason": None}]} for d in deltas(message)
        ]
        last = {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage}
        return stream_of([*chunks, whole | last])

    def _messages(self, call):
        body, messages = call.body, call.body["messages"]
        require("anthropic-version" in call.headers and "max_tokens" in body, "A required field is missing.")
        require(all(m["role"] in ("user", "assistant") for m in messages), "Unexpected role.")
        require(messages[-1]["role"] == "user", "The last turn must be the user's.")
        for block in (block for message in messages for block in blocks(message["content"])):
            require(
                block["type"] in ("text", "image", "document", "thinking", "tool_use", "tool_result"),
                "Bad tag.",
            )
            require(block.get("text", ".").strip(), "Text blocks must not be blank.")
        schema = body.get("output_config", {}).get("format", {}).get("schema")
        for node in nodes(schema):
            require(
                not ("enum" in node and isinstance(node.get("type"), list)), "Invalid schema: enum and types."
            )
            require("maxItems" not in node and node.get("minItems", 0) < 2, "Invalid schema: bounds.")
            is_object = "object" in str(node.get("type")) and "properties" not in node.get("type")
            require(
                not is_object or node.get("additionalProperties") is False, "Invalid schema: open object."
            )

        system, last = body.get("system", ""), blocks(messages[-1]["content"])[-1]
        content = [{"type": "text", "text": self._says(schema, text_of(system), messages)}]
        if last["type"] == "tool_result":
            thinking, use = messages[-2]["content"]
            require(
                thinking == THINKING and use["id"] == last["tool_use_id"], "The turn must come back whole."
            )
            content[0]["text"] = f"echo: {last['content']}"
        elif body.get("tools"):
            require("input_schema" in body["tools"][0], "A tool needs an input_schema.")
            content = [
                THINKING,
                {"type": "tool_use", "id": "t1", "name": body["tools"][0]["name"], "input": {"order": 7}},
            ]

        everything = [{"content": system}, *messages]
        read, written = self._cache(call, marked(everything, "cache_control"))
        tokens = len("".join(text_of(message["content"]) for message in everything)) // 4 + 8
        counts = {"cache_read_tokens": read, "cache_write_tokens": written}
        self._charge("anthropic", body["model"], input_tokens=tokens, output_tokens=5, **counts)
        usage = {"input_tokens": tokens - read - written, "output_tokens": 5}
        usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        reply = {
            "id": "m1",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
        }
        reply |= {
            "stop_reason": "tool_use" if len(content) > 1 else "end_turn",
            "stop_sequence": None,
            "usage": usage,
        }
        return stream_of(list(events(reply))) if body.get("stream") else reply


def marked(messages, mark):
    """The prompt, up to its last block that has this key."""
    parts = [block for message in messages for block in blocks(message.get("content"))]
    end = max((number for number, block in enumerate(parts, 1) if mark in block), default=0)
    return text_of(parts[:end])


def halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


def deltas(message):
    yield {"role": "assistant"}
    for key in ("reasoning_content", "content"):
        yield from ({key: half} for half in halves(message[key])) if message.get(key) else ()
    for detail in message.get("reasoning_details", ()):
        first, second = halves(detail["text"])
        yield {"reasoning_details": [detail | {"text": first, "signature": None}]}
        yield {"reasoning_details": [detail | {"text": second}]}
    for call in message.get("tool_calls", ()):
        first, second = halves(call["function"]["arguments"])
        yield {"tool_calls": [call | {"index": 0, "function": call["function"] | {"arguments": first}}]}
        yield {"tool_calls": [{"index": 0, "function": {"arguments": second}}]}


def events(reply):
    usage = reply["usage"]
    start = reply | {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 1}}
    yield {"type": "message_start", "message": start}
    yield {"type": "ping"}
    for index, block in enumerate(reply["content"]):
        texts = {key: block[key] for key in ("text", "thinking", "signature") if key in block}
        empty = block | dict.fromkeys(texts, "") | ({"input": {}} if "input" in block else {})
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        pieces = [
            {"type": f"{key}_delta", key: piece}
            for key, text in texts.items()
            for piece in ([text] if key == "signature" else halves(text))
        ]
        if "input" in block:
            pieces = [
                {"type": "input_json_delta", "partial_json": p} for p in halves(json.dumps(block["input"]))
            ]
        yield from ({"type": "content_block_delta", "index": index, "delta": piece} for piece in pieces)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": usage["output_tokens"]}}
    yield {"type": "message_stop"}
