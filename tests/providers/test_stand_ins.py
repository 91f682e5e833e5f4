"""The providers' own SDKs get along with the stand-in, at the addresses that the same variables give them."""

import json

import pytest

from tests.stand_ins.providers import HOSTS, key_of

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": SCHEMA}}]


def client_of(prefix, providers):
    """Gemini, OpenRouter, DeepSeek and vLLM document OpenAI's SDK for this API."""
    import groq
    import openai
    from openai.providers import bedrock

    strict = {"max_retries": 0, "_strict_response_validation": prefix != "gemini"}
    if prefix == "groq":
        return groq.Groq(**strict)
    if prefix == "bedrock":
        return openai.OpenAI(provider=bedrock(), **strict)
    if prefix == "openai":
        return openai.OpenAI(**strict)
    return openai.OpenAI(
        base_url=f"{providers.url}/{prefix}{HOSTS[prefix].path}", api_key=key_of(prefix), **strict
    )


@pytest.mark.parametrize("prefix", [prefix for prefix in HOSTS if prefix not in ("anthropic", "mistral")])
def test_chat(providers, prefix):
    with client_of(prefix, providers) as client:
        create, model = client.chat.completions.create, HOSTS[prefix].model
        assert create(model=model, messages=HELLO).choices[0].message.content == "echo: Hello"
        chunks = create(model=model, messages=HELLO, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "echo: Hello"
        asking = create(model=model, messages=HELLO, tools=TOOLS).choices[0].message
        result = {"role": "tool", "tool_call_id": asking.tool_calls[0].id, "content": "shipped"}
        history = [*HELLO, asking.model_dump(exclude_none=True), result]
        assert (
            create(model=model, messages=history, tools=TOOLS).choices[0].message.content == "echo: shipped"
        )


def test_embeddings_and_refusals(providers):
    import openai

    with client_of("openai", providers) as client:
        reply = client.embeddings.create(
            model="text-embedding-3-small", input=["ab"], encoding_format="float"
        )
        assert reply.data[0].embedding == [2, 97, 0.5]
        with pytest.raises(openai.BadRequestError, match="max_completion_tokens"):
            client.chat.completions.create(model="o3", messages=HELLO, max_tokens=5)


def test_mistral(providers):
    from mistralai.client import Mistral

    with Mistral(api_key=key_of("mistral"), server_url=f"{providers.url}/mistral") as client:
        asked = {"model": HOSTS["mistral"].model, "messages": HELLO, "random_seed": 1}
        assert client.chat.complete(**asked).choices[0].message.content == "echo: Hello"
        deltas = [event.data.choices[0].delta for event in client.chat.stream(**asked)]
        assert "".join(delta.content or "" for delta in deltas) == "echo: Hello"
        (call,) = client.chat.complete(**asked, tools=TOOLS).choices[0].message.tool_calls
        assert json.loads(call.function.arguments) == {"order": 7}


def test_anthropic(providers):
    import anthropic
    import pydantic

    class Order(pydantic.BaseModel):
        order: int

    asked = {"model": HOSTS["anthropic"].model, "max_tokens": 100}
    tools = [{"name": "look_up", "input_schema": SCHEMA}]
    with anthropic.Anthropic(max_retries=0, _strict_response_validation=True) as client:
        assert client.messages.parse(**asked, messages=HELLO, output_format=Order).parsed_output == Order(
            order=1
        )
        with client.messages.stream(**asked, messages=HELLO, tools=tools) as stream:
            thinking, use = stream.get_final_message().content
        assert (thinking.signature, use.input) == ("s3", {"order": 7})
        said = {
            "role": "assistant",
            "content": [block.model_dump(exclude_none=True) for block in (thinking, use)],
        }
        result = {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "shipped"}],
        }
        assert (
            client.messages.create(**asked, messages=[*HELLO, said, result]).content[0].text
            == "echo: shipped"
        )
