import enum
import json
import pickle
import socket
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import jsonschema
import orjson
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, RootModel, create_model

from aiquery.datatypes import (
    STRING,
    array_of,
    ddl_of_model,
    enum_of,
    parse_response_format,
    parse_type,
    struct_of,
)
from aiquery.errors import RowError, SetupError
from tests.datatypes.strategies import typed_values

MOOD = "ENUM('positive','negative')"


def to_python(type_, canonical):
    array = type_.to_arrow(orjson.loads(orjson.dumps([canonical, None])))
    array.validate(full=True)
    assert array.type == type_.arrow
    value, null = array.to_pylist(maps_as_pydicts="strict")
    assert null is None
    return value


@pytest.mark.parametrize(
    ("spellings", "arrow"),
    [
        (["string", "VARCHAR", "CHAR(3)", "ENUM('a')", 'enum("a")'], pa.string()),
        (["INT8", "LONG"], pa.int64()),
        (["DOUBLE PRECISION"], pa.float64()),
        (["DECIMAL", "NUMERIC(10)"], pa.decimal128(10, 0)),
        (["TIMESTAMP", "timestamp with time zone"], pa.timestamp("us", "UTC")),
        (["TIMESTAMP_NTZ", "DATETIME"], pa.timestamp("us")),
        (["ARRAY<ARRAY<INT>>", "INT[][2]", "ARRAY<INT>[]"], pa.list_(pa.list_(pa.int32()))),
        (["MAP<STRING,INT>", "MAP(VARCHAR, INT)"], pa.map_(pa.string(), pa.int32())),
        (
            [
                "date DATE, select INT",
                "date: DATE, `select`: INT NOT NULL COMMENT 'a, b>'",
                "STRUCT<date:DATE, -- the day\n select:INT>",
                'STRUCT("date" DATE, "select" INT)',
            ],
            pa.struct([("date", pa.date32()), ("select", pa.int32())]),
        ),
    ],
)
def test_spellings_mean_one_type(spellings, arrow):
    assert {parse_type(ddl).arrow for ddl in spellings} == {arrow}


@pytest.mark.parametrize(
    ("ddl", "message"),
    [
        ("", "expected STRING"),
        ("STRUCT<a:INTT>", ">>>INTT"),
        ("a INT, A STRING", ">>>A STRING.*already a field"),
        ("STRUCT<>", "field name"),
        ("ARRAY<INT", "expected '>'"),
        ("ARRAY<INT>; DROP TABLE t", ">>>; DROP"),
        ("DECIMAL(39,0)", "precision"),
        ("DECIMAL(3,4)", "scale"),
        ("MAP<ARRAY<INT>,INT>", ">>>ARRAY.*key"),
        ("ENUM()", "label"),
        ("ENUM('a", "quotes"),
        ("INTERVAL", ">>>INTERVAL"),
        pytest.param("ARRAY<" * 5000 + "INT" + ">" * 5000, "more than 32 deep", id="deep"),
        pytest.param("INT" + "[]" * 5000, "more than 32 deep", id="deep suffix"),
    ],
)
def test_a_bad_type_is_pointed_at(ddl, message):
    with pytest.raises(SetupError, match=message):
        parse_type(ddl)


@pytest.mark.parametrize("ddl", ["INT[][]", "ARRAY<INT[]>", "STRUCT(a INT)[]", "a MAP<INT,INT>"])
def test_nesting_is_counted_alike_in_every_spelling(ddl):
    parse_type(ddl, max_nesting=2)
    with pytest.raises(SetupError, match=r"nested .* max_type_nesting"):
        parse_type(ddl, max_nesting=1)


def test_constructors_match_ddl():
    built = struct_of({"tags": array_of(enum_of(["it's", "a\\n"])), "note": STRING})
    assert built == parse_type(r"tags ENUM('it''s', 'a\\n')[], note STRING")
    assert [field.is_text for field in built.fields.values()] == [False, True]
    for build in (
        lambda: enum_of([]),
        lambda: enum_of([None]),
        lambda: struct_of({"a": STRING, "A": STRING}),
    ):
        with pytest.raises(SetupError):
            build()


def test_schema_wraps_a_value_and_does_not_offer_null():
    assert parse_type(MOOD).json_schema() == {
        "name": "result",
        "strict": True,
        "schema": {
            "type": "object",
            "properties": {"value": {"type": "string", "enum": ["positive", "negative"]}},
            "required": ["value"],
            "additionalProperties": False,
        },
    }


def test_schema_follows_not_null_and_comments():
    schema = parse_type("a INT NOT NULL COMMENT 'age', b ENUM('x')").json_schema()["schema"]
    assert schema["properties"] == {
        "a": {"type": "integer", "description": "age"},
        "b": {"type": ["string", "null"], "enum": ["x", None]},
    }


def test_schema_is_not_strict_where_openai_would_refuse():
    for type_ in (
        parse_type("a MAP<STRING,INT>[]"),
        parse_type("INT" + "[]" * 11),
        enum_of(map(str, range(1001))),
    ):
        assert type_.json_schema()["strict"] is False


@pytest.mark.parametrize(
    ("ddl", "text", "expected"),
    [
        ("STRING", ' {"value": "as written"} ', ' {"value": "as written"} '),
        ("INT", '"42"', 42),
        ("INT", "3.0", 3),
        ("INT", '{"value": 7, "why": "extra"}', 7),
        ("BIGINT", "9007199254740993.0", 9007199254740993),
        ("INT", '```json\n{"value": 1}\n```', 1),
        ("INT", "```json 1```", 1),
        ("INT", "Here it is:\r\n```\r\n1\r\n```\r\nAnything else?", 1),
        ("INT", '<think>{"value": 2}?\n```\n3\n```</think>\n1', 1),
        ("INT", "two?\n</think>\n1", 1),
        ("BOOLEAN", "No.", False),
        (MOOD, "**Positive**.", "positive"),
        ("ENUM('a','A')", "A", "A"),
        ("ENUM('1','null')", "null", "null"),
        ("ENUM('1','2')", '{"value": 2}', "2"),
        (
            "DECIMAL(38,19)",
            "1234567890123456789.1234567890123456789",
            "1234567890123456789.1234567890123456789",
        ),
        ("DECIMAL(2,2)", "-0", "0.00"),
        ("DATE", "2024-02-29", "2024-02-29"),
        ("TIMESTAMP", "2024-01-01 02:00:00+02:00", "2024-01-01T00:00:00+00:00"),
        ("TIMESTAMP", "2024-01-01T02:00:00", "2024-01-01T02:00:00+00:00"),
        ("TIMESTAMP_NTZ", "2024-01-01T02:00:00Z", "2024-01-01T02:00:00"),
        ("a INT, b STRING", '{"A": null, "b": {"x": 1.10}, "c": 0}', {"a": None, "b": '{"x":1.10}'}),
        ("a STRING", '{"a": "```\\n</think>"}', {"a": "```\n</think>"}),
        ("a INT", '{"value": {"a": 1}}', {"a": 1}),
        ("value INT", '{"value": 1}', {"value": 1}),
        ("MAP<STRING,INT>", '{"value": 1}', {"value": 1}),
        ("MAP<STRING,STRING>", '{"value": {"k": "v"}}', {"k": "v"}),
    ],
)
def test_reads(ddl, text, expected):
    assert parse_type(ddl).read(text) == expected


@pytest.mark.parametrize(
    ("ddl", "text", "message"),
    [
        ("INT", "", "cannot be read as INT"),
        ("INT", "1.5", "whole number.*got 1.5"),
        ("INT", "true", "got true"),
        ("INT", "null", "got null"),
        ("INT", "1e999999999", "whole number"),
        ("INT", '{"error": 404}', "got {'error': 404}"),
        ("INT", "It is 3 or 4", "It is 3 or 4"),
        ("INT", "```\n1\n```\nor\n```\n2\n```", "cannot be read"),
        ("INT", "<think>1", "<think>1"),
        ("INT", '{"value": 1, "value": 2}', "repeats a key"),
        ("TINYINT", "128", "-128 to 127"),
        ("FLOAT", "1e39", "FLOAT"),
        ("a DOUBLE", '{"a": NaN}', "at a: .*got NaN"),
        ("a STRING", '{"a": [NaN]}', "at a"),
        ("a STRING", '{"a": "\\ud800"}', "Unicode"),
        ("BOOLEAN", "1", "got 1"),
        ("DECIMAL(3,2)", "10", "1 digits before"),
        ("DECIMAL(3,2)", "1.005", "2 after"),
        ("DATE", '"2023-02-29"', "DATE"),
        ("TIMESTAMP", '"2024-01-01-05:00"', "TIMESTAMP"),
        ("TIMESTAMP", '"0001-01-01T00:00:00+01:00"', "TIMESTAMP"),
        ("TIMESTAMP_NTZ", '"2024-01-01T00:00:00+01:00"', "no zone"),
        (MOOD, "not positive", "not positive"),
        (MOOD, '{"value": "neutral"}', "one of.*'negative'.*got 'neutral'"),
        ("ENUM('ab','AB')", "Ab", "cannot be read"),
        ("INT[2]", "[1]", "array of 2"),
        ("a INT, b INT", '{"a": 1}', "at b: .*missing"),
        ("a INT NOT NULL", '{"a": null}', "at a: .*got null"),
        ("a INT", 'I cannot say, but one example is {"a": 1}', "cannot be read"),
        ("a STRUCT<b: MAP<STRING,INT>>[]", '{"a": [null, {"b": {"k": "x"}}]}', r"at a\[1\]\.b\['k'\]"),
        ("MAP<INT,INT>", '{"1": 1, "01": 2}', "each key once"),
        ("MAP<STRING,INT>", '{"value": null}', "got null"),
        pytest.param("INT[]", "[" * 100_000, "cannot be read", id="deep"),
        pytest.param("DOUBLE", "9" * 100_000, "cannot be read", id="long"),
        pytest.param("DECIMAL(9,2)", "0." + "9" * 5_000_000, "2 after", id="long fraction"),
        ("DECIMAL(9,2)", "1e-999999999", "2 after"),
        ("INT", "1e99999999999999999999", "cannot be read"),
    ],
)
def test_a_wrong_answer_is_a_short_row_error(ddl, text, message):
    with pytest.raises(RowError, match=message) as caught:
        parse_type(ddl).read(text)
    assert len(str(caught.value).encode()) < 400


def test_check_takes_floats_from_any_decoder():
    assert STRING.check(0.25) == "0.25"
    assert parse_type("DECIMAL(3,2)").check(0.1) == "0.10"
    for ddl, value in (
        ("BIGINT", 2.0**60),
        ("DECIMAL(38,0)", 1e22),
        ("DOUBLE", float("inf")),
        ("STRING", [float("nan")]),
    ):
        with pytest.raises(RowError):
            parse_type(ddl).check(value)


@pytest.mark.slow
@settings(max_examples=300)
@given(typed_values())
def test_any_value_of_any_type_arrives_equal(case):
    ddl, value, expected = case
    type_ = pickle.loads(pickle.dumps(parse_type(ddl)))
    answer = json.dumps(value if type_.fields else {"value": value})
    assert to_python(type_, type_.read(value if type_.is_text else answer)) == expected
    assert to_python(type_, type_.check(type_.check(value))) == expected
    assert parse_type(type_.ddl).json_schema() == type_.json_schema()
    jsonschema.Draft202012Validator.check_schema(type_.json_schema()["schema"])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda values: st.lists(values) | st.dictionaries(st.sampled_from(["value", "a", "b", "1"]), values),
    max_leaves=5,
)
SCRAPS = [
    "```",
    "json",
    "\n",
    "<think>",
    "</think>",
    "{",
    "}",
    '"',
    "1",
    "e99",
    "-",
    ".",
    "\ud800",
    "2024-01-01",
]
ANSWERS = JSON.map(json.dumps) | st.lists(st.sampled_from(SCRAPS)).map("".join)


@pytest.mark.slow
@settings(max_examples=300)
@given(typed_values(), st.lists(ANSWERS, max_size=5))
def test_any_answer_is_a_value_or_a_row_error(case, answers):
    type_ = parse_type(case[0])
    for answer in answers:
        try:
            assert to_python(type_, type_.read(answer)) is not None
        except RowError as error:
            str(error).encode()
        with suppress(RowError):
            assert json.loads(parse_response_format(case[0]).read(answer)) is not None


@given(ANSWERS | st.sampled_from(["[" * 1000 + "]" * 1000, '{"%s": 1}' % ("k" * 100_000), "1e999"]))
def test_any_answer_fits_a_users_schema_or_is_a_short_row_error(answer):
    schema = {"multipleOf": 0.1, "items": {"$ref": "#"}, "additionalProperties": {"type": "string"}}
    for form in '{"type": "json_object"}', with_schema(schema):
        try:
            json.loads(parse_response_format(form).read(answer).encode())
        except RowError as error:
            assert len(str(error).encode()) < 2000


@given(
    st.lists(st.sampled_from([*"<>()[],:'`\"\\ a1é²", "STRUCT", "MAP", "ENUM", "DECIMAL", "INT", "/*", "{#"]))
)
@settings(max_examples=500)
def test_any_ddl_is_a_type_or_a_setup_error(pieces):
    with suppress(SetupError):
        type_ = parse_type("".join(pieces))
        assert parse_type(type_.ddl) == type_


class Colour(enum.Enum):
    RED = "red"


class Line(BaseModel):
    price: Annotated[Decimal, Field(max_digits=6, decimal_places=2)] | None
    colour: Colour = Field(description="it's paint")


class Order(BaseModel):
    lines: list[Line]
    counts: dict[str, int | None]
    state: Literal["open", "shut", None]
    day: date = Field(alias="order day")
    at: datetime | None


class Tree(BaseModel):
    children: list["Tree"]


def test_a_pydantic_model_stands_for_ddl():
    assert parse_type(ddl_of_model(Order)) == parse_type(
        "lines STRUCT<price DECIMAL(6,2), colour ENUM('red') NOT NULL COMMENT 'it''s paint'>[] NOT NULL,"
        "counts MAP<STRING,BIGINT> NOT NULL, state ENUM('open','shut'), "
        "`order day` DATE NOT NULL, at TIMESTAMP"
    )
    assert ddl_of_model(RootModel[list[float]]) == "ARRAY<DOUBLE>"


def test_a_model_without_a_sql_type_is_refused():
    for annotation in Any, int | str, list, tuple[int, str]:
        with pytest.raises(SetupError, match=r"M\.x has no SQL type"):
            ddl_of_model(create_model("M", x=annotation))
    with pytest.raises(SetupError, match="contains itself"):
        ddl_of_model(Tree)


@pytest.mark.parametrize(
    ("form", "answer", "result"),
    [
        ("STRUCT<w:STRUCT<a:INT>>", '{"a": "1"}', '{"a":1}'),
        ("STRUCT<w:STRUCT<a:INT>>", '{"w": {"a": 1}}', '{"a":1}'),
        ("STRUCT<a:INT>", '{"a": 1}', '{"a":1}'),
        (
            "a DECIMAL(22,20), b DATE",
            '{"a": 0.1, "b": "2024-01-01"}',
            '{"a":0.1' + "0" * 19 + ',"b":"2024-01-01"}',
        ),
        ("ARRAY<STRING>", '{"value": ["x"]}', '["x"]'),
        ('{"type": "text"}', "plain", "plain"),
        (
            '{"type": "json_object"}',
            '```json\n{"n": 0.10000000000000000001}\n```',
            '{"n": 0.10000000000000000001}',
        ),
    ],
)
def test_response_format_gives_json_text(form, answer, result):
    assert parse_response_format(form).read(answer) == result


def with_schema(schema):
    return json.dumps({"type": "json_schema", "json_schema": {"schema": schema}})


def test_response_format_on_the_wire():
    assert parse_response_format('{"type": "text"}').wire is None
    assert parse_response_format("STRUCT<w:STRUCT<a:INT>>").wire == {
        "type": "json_schema",
        "json_schema": parse_type("a INT").json_schema(),
    }
    envelope = parse_response_format(with_schema({"type": "object"})).wire["json_schema"]
    assert envelope == {"name": "result", "schema": {"type": "object"}, "strict": False}


def test_response_format_validates_answers():
    form = parse_response_format(
        with_schema({"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"maximum": 5}}})
    )
    assert form.read('{"n": 5}') == '{"n": 5}'
    with pytest.raises(RowError, match=r"at \$\.n: 6 is greater"):
        form.read('{"n": 6}')
    for answer in "[1]", '{"a": NaN}', "{", '{"a": "\\ud800"}':
        with pytest.raises(RowError):
            parse_response_format('{"type": "json_object"}').read(answer)


@pytest.mark.parametrize(
    "form",
    [
        "{",
        '{"type": "xml"}',
        '{"type": "json_schema"}',
        with_schema({"type": "thing"}),
        with_schema({"$ref": "#"}),
        with_schema({"$schema": []}),
        with_schema({"items": {"$ref": "#/$defs/absent"}}),
        with_schema({"items": {"items": {"items": {}}}}),
    ],
)
def test_a_bad_response_format_is_a_setup_error(form):
    with pytest.raises(SetupError, match="responseFormat"):
        parse_response_format(form, max_nesting=2)


def test_a_remote_ref_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(SetupError, match="not in it"):
            parse_response_format(with_schema({"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/s.json"}))
        with pytest.raises(BlockingIOError):
            server.accept()
