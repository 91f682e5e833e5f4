"""From a reply to a value. An empty or wrongly typed answer is a row error, never a value."""

import dataclasses
from typing import Any

import pyarrow as pa

from aiquery.agents.conversation import Agents
from aiquery.agents.resume import Resume
from aiquery.datatypes import STRING, ResponseFormat, ResultType, parse_response_format, parse_type
from aiquery.endpoints.target import Target
from aiquery.errors import RowError, sentence
from aiquery.functions.declaration import Arguments
from aiquery.functions.results import VECTOR, Codec, codec_of
from aiquery.jsontext import Json, json_text
from aiquery.protocols.embeddings import floats_of
from aiquery.protocols.messages import Reply, Request
from aiquery.protocols.reading import answer_text
from aiquery.protocols.writing import user_message
from aiquery.runtime.job import Job

# A returnType with one of these fields may describe the endpoint's own reply.
_REPLY_FIELDS = frozenset({"output", "messages", "choices", "custom_outputs", "predictions"})


class Answer:
    """What a call asks for: plain text, a `returnType` or a `responseFormat`."""

    def __init__(
        self, result_type: ResultType | None = None, response_format: ResponseFormat | None = None
    ) -> None:
        self._type = result_type or STRING
        self._format = response_format
        self._keeps_vectors = result_type is None or result_type.arrow == VECTOR.type
        self._may_be_reply = bool(_REPLY_FIELDS.intersection(self._type.fields or ()))
        self._wire = response_format.wire if response_format else None
        if not self._type.is_text and not response_format:
            self._wire = {"type": "json_schema", "json_schema": self._type.json_schema()}

    @classmethod
    def asked_by(cls, arguments: Arguments) -> "Answer":
        ddl, form = arguments.text("returnType"), arguments.text("responseFormat")
        nesting = arguments.agents.settings.max_type_nesting
        result_type = None if ddl is None else parse_type(ddl, nesting)
        return cls(result_type, None if form is None else parse_response_format(form, nesting))

    def codec(self, target: Target) -> Codec:
        return VECTOR if target.protocol.takes == "texts" and self._keeps_vectors else codec_of(self._type)

    def _wire_format(self, target: Target) -> Json | None:
        return None if self._may_be_reply and target.kind == "agent" and not target.loop_over else self._wire

    async def ask(
        self, job: Job, agents: Agents, target: Target, request: Request, resume: Resume | None = None
    ) -> Any:
        """The value. A model whose answer misses its type is asked once more, and shown the error."""
        request.response_format = self._wire_format(target)
        reply = await agents.converse(job, target, request, resume=resume)
        try:
            return self.read(reply)
        except RowError as error:
            is_plain_model = (
                target.kind == "model" and target.protocol.dialect and not (request.tools or resume)
            )
            if not (is_plain_model and request.response_format and reply.text and reply.text.strip()):
                raise
            correction = user_message(f"{sentence(error)} Answer again, with nothing but the JSON object.")
        target.quirks.keeps_to_schemas = False
        await job.keep("turn/0", reply)
        messages = [*request.messages, {"role": "assistant", "content": reply.text}, correction]
        return self.read(await job.ask("corrected", target, dataclasses.replace(request, messages=messages)))

    def read(self, reply: Reply) -> Any:
        if reply.predictions is not None:
            return self._read_prediction(reply.predictions[0])
        try:
            text = answer_text(reply)
            return self._type.read(self._format.read(text) if self._format else text)
        except RowError:
            if self._may_be_reply and isinstance(reply.raw, dict):
                for body in (reply.raw, reply.raw.get("output")):
                    if isinstance(body, dict) and _REPLY_FIELDS.intersection(self._type.fields or (), body):
                        return self._read_reply(body)
            raise

    def _read_reply(self, body: Json) -> Any:
        """A reply leaves out what it does not have, and its items differ in their fields."""
        return self._type.check(_with_absent_as_null(body, self._type.arrow))

    def _read_prediction(self, prediction: Any) -> Any:
        if isinstance(prediction, RowError):
            raise prediction
        if prediction is None or prediction == "":
            raise RowError("The prediction is empty, null or NaN.")
        if isinstance(prediction, bytes):
            if self._keeps_vectors:
                return prediction
            prediction = floats_of(prediction)
        if self._type.is_text:
            return json_text(prediction)
        is_wrapped = isinstance(prediction, dict) and "predictions" in prediction
        if "predictions" in (self._type.fields or ()) and not is_wrapped:
            prediction = {"predictions": [prediction]}
        return self._type.read(prediction) if isinstance(prediction, str) else self._type.check(prediction)


def _with_absent_as_null(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {field.name: _with_absent_as_null(value.get(field.name), field.type) for field in kind}
    if isinstance(value, list) and pa.types.is_list(kind):
        return [_with_absent_as_null(item, kind.value_type) for item in value]
    return value
