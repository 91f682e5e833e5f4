"""What one model's server takes. It starts as what is known of its provider, and learns from refusals."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from aiquery.jsontext import Json, json_text
from aiquery.protocols.messages import Request

CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
"""The names that the limit on an answer's tokens goes by."""

# Fields that we add, and that a request can do without.
_OPTIONAL = ("user", "metadata", "stream_options", "prompt_cache_options", "prompt_cache_key")
_CACHE_MARKS = re.compile("cache_control|prompt_cache_breakpoint")
_FORMAT = re.compile(
    r"response.?format|json.?(schema|object|mode)|output_config|text\.format|structured.output"
)
_NOT_TAKEN = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|extra|not (permitted|allowed)|instead"
)
_ABOUT_THIS_SCHEMA = re.compile(r"invalid.{0,6}schema|schema.{0,40}(too |invalid|exceed)|grammar|\.schema")
# These speak of the answer or of the prompt, although they name the format.
_ABOUT_THE_ROW = re.compile(r"failed to (generate|validate)|json_validate_failed|context.(length|window)")
_MOST_REFUSED_SCHEMAS = 1000

SchemaForm = Callable[[Json], Json | None]
"""A JSON schema in the form that a server takes. None if it has no such form."""


@dataclass(eq=False)
class Quirks:
    format: Literal["json_schema", "json_object"] | None = "json_schema"
    """The best `response_format` that it takes. With any but the first, the schema goes in the prompt."""
    keeps_to_schemas: bool | None = None
    """False once an answer has missed its type. From then on the schema goes in the prompt too."""
    schema_forms: tuple[SchemaForm, ...] = ()
    tool_form: SchemaForm | None = None
    beside_a_schema: Json = field(default_factory=dict)
    refused_schemas: frozenset[str] = frozenset()
    cap: str | None = None
    """The one of `CAPS` that it takes. If None, the user's is sent."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    left_out: frozenset[str] = frozenset()
    pdf_part: Literal["file", "document_url", "image_url"] = "file"
    caching: Literal["automatic", "marks", "key"] | None = None
    """How its prompt cache finds the part that rows share."""
    batch_size: int = 2**31
    batch_bytes: int = 2**20
    """Well under the 4 MB that Model Serving takes."""
    lessons: int = 0
    """How often a refusal has changed any of this."""

    def adapted(self, request: Request) -> Request:
        if request.parameters and (self.cap or self.renamed):
            names = {**self.renamed, **dict.fromkeys(CAPS if self.cap else (), self.cap)}
            parameters = {names.get(name) or name: value for name, value in request.parameters.items()}
            request = dataclasses.replace(request, parameters=parameters)
        if request.tools and self.tool_form:
            request = dataclasses.replace(request, tools=list(map(self._tool, request.tools)))
        return self._with_format(request, request.response_format) if request.response_format else request

    def optional(self, **fields: object) -> Json:
        """Those of our own fields that the server has not refused."""
        return {name: value for name, value in fields.items() if name not in self.left_out}

    def learn(self, refusal: str, request: Request, body: Json) -> None:
        """Take note of what the server has against this body. What the user wrote is only ever renamed."""
        refusal, own = refusal.lower(), request.parameters.keys() | request.extra_body.keys()
        named = set(re.findall(r"\w+", refusal)) & body.keys() if _NOT_TAKEN.search(refusal) else set()
        if ours := named.intersection(_OPTIONAL) - own - self.left_out:
            self.left_out |= ours
        elif named.intersection(CAPS[:2]) - request.extra_body.keys() and not self.cap:
            self.cap = CAPS[0] if CAPS[1] in named else CAPS[1]
        elif self.caching == "marks" and request.shared and _CACHE_MARKS.search(refusal):
            self.caching = "automatic"
        elif not self._learn_format(refusal, request):
            return
        self.lessons += 1

    def _learn_format(self, refusal: str, request: Request) -> bool:
        sent = self.adapted(request).response_format
        is_about_it = _FORMAT.search(refusal) or (self.beside_a_schema and "requested parameters" in refusal)
        if not sent or not is_about_it or _ABOUT_THE_ROW.search(refusal):
            return False
        if sent["type"] != "json_schema":
            self.format = None
        elif _ABOUT_THIS_SCHEMA.search(refusal) and len(self.refused_schemas) < _MOST_REFUSED_SCHEMAS:
            self.refused_schemas |= {json_text(request.response_format)}
        else:
            self.format = "json_object"
        return True

    def _with_format(self, request: Request, asked: Json) -> Request:
        envelope = asked.get("json_schema")
        sent = self._schema_format(asked, envelope) if envelope else None
        instructions, extra_body = request.instructions, request.extra_body
        # A server that is only asked for JSON may still need to read that word in the prompt.
        if self.keeps_to_schemas is False or (not sent and (envelope or self.format != "json_schema")):
            fitting = f" that fits this JSON schema: {json_text(envelope['schema'])}" if envelope else "."
            wish = f"Reply with nothing but a JSON object{fitting}"
            instructions = f"{instructions}\n\n{wish}" if instructions else wish
        if sent:
            extra_body = self.beside_a_schema | extra_body
        elif self.format and (not envelope or envelope["schema"].get("type") == "object"):
            sent = {"type": "json_object"}
        return dataclasses.replace(
            request, instructions=instructions, response_format=sent, extra_body=extra_body
        )

    def _schema_format(self, asked: Json, envelope: Json) -> Json | None:
        if self.format != "json_schema" or (
            self.refused_schemas and json_text(asked) in self.refused_schemas
        ):
            return None
        schema = envelope["schema"]
        for form in self.schema_forms:
            if (schema := form(schema)) is None:
                return None
        return asked | {"json_schema": envelope | {"schema": schema}}

    def _tool(self, tool: Json) -> Json:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self._tool(tool["function"])}
        schema = tool.get("parameters") and self.tool_form and self.tool_form(tool["parameters"])
        return tool | {"parameters": schema} if schema else tool
