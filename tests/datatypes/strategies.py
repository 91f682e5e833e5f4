"""Random result types, each with a JSON value and the Python value that it must become."""

import base64
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

from hypothesis import strategies as st

TEXT = st.text(st.characters(codec="utf-8"), max_size=8)
NAMES = st.sampled_from(["a", "B", "value", "select", "date", "two words", "it's", 'q"', "b`t", "é", "x.y"])
MOMENTS = st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1))
ZONES = st.integers(-12 * 60, 14 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))


def _same(values):
    return values.map(lambda value: (value, value))


def _integer(spellings, bits):
    return spellings, _same(st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def _instant(moment, zone):
    return moment.replace(tzinfo=zone).isoformat(), moment.replace(tzinfo=zone).astimezone(UTC)


KEYS = [(["STRING", "VARCHAR"], _same(TEXT)), _integer(["INT", "integer"], 32)]
SCALARS = [
    *KEYS,
    (["BOOLEAN"], _same(st.booleans())),
    _integer(["TINYINT", "BYTE"], 8),
    _integer(["SMALLINT", "SHORT"], 16),
    _integer(["BIGINT", "LONG"], 64),
    (["FLOAT", "REAL"], _same(st.floats(width=32, allow_nan=False, allow_infinity=False))),
    (["DOUBLE"], _same(st.floats(allow_nan=False, allow_infinity=False))),
    (["DATE"], MOMENTS.map(lambda moment: (moment.date().isoformat(), moment.date()))),
    (["TIMESTAMP", "TIMESTAMPTZ"], st.builds(_instant, MOMENTS, ZONES)),
    (["TIMESTAMP_NTZ"], MOMENTS.map(lambda moment: (moment.isoformat(), moment))),
    (["BINARY", "BLOB"], st.binary(max_size=6).map(lambda data: (base64.b64encode(data).decode(), data))),
]


def _one_of(table):
    return st.one_of(st.tuples(st.sampled_from(spellings), st.just(pairs)) for spellings, pairs in table)


def _or_null(pairs):
    return st.one_of(pairs, pairs, st.just((None, None)))


@st.composite
def _decimals(draw):
    precision = draw(st.integers(1, 38))
    scale = draw(st.integers(0, precision))
    numbers = st.integers(1 - 10**precision, 10**precision - 1).map(lambda n: Decimal(f"{n}e-{scale}"))
    return f"DECIMAL({precision},{scale})", numbers.map(lambda number: (format(number, "f"), number))


@st.composite
def _enums(draw):
    labels = draw(st.lists(TEXT, min_size=1, max_size=3, unique=True))
    quoted = ("'" + label.replace("\\", "\\\\").replace("'", "''") + "'" for label in labels)
    return f"ENUM({','.join(quoted)})", _same(st.sampled_from(labels))


@st.composite
def _arrays(draw, types):
    ddl, pairs = draw(types)
    lists = st.lists(_or_null(pairs), max_size=3)
    spelling = draw(st.sampled_from([f"ARRAY<{ddl}>", f"{ddl}[]"]))
    return spelling, lists.map(lambda items: ([sent for sent, _ in items], [got for _, got in items]))


def _objects(entries):
    return {str(key): sent for key, (sent, _) in entries.items()}, {
        key: got for key, (_, got) in entries.items()
    }


@st.composite
def _maps(draw, types):
    (key_ddl, keys), (ddl, pairs) = draw(_one_of(KEYS)), draw(types)
    entries = st.dictionaries(keys.map(lambda pair: pair[0]), _or_null(pairs), max_size=3)
    return draw(st.sampled_from([f"MAP<{key_ddl},{ddl}>", f"MAP({key_ddl}, {ddl})"])), entries.map(_objects)


@st.composite
def _structs(draw, types):
    fields = draw(st.dictionaries(NAMES, types, min_size=1, max_size=3))
    shape, quote, colon = draw(st.sampled_from([("STRUCT<{}>", "`", ":"), ("STRUCT({})", '"', " ")]))
    members = (
        quote + name.replace(quote, quote * 2) + quote + colon + ddl for name, (ddl, _) in fields.items()
    )
    rows = st.fixed_dictionaries({name: _or_null(pairs) for name, (_, pairs) in fields.items()})
    return shape.format(", ".join(members)), rows.map(_objects)


TYPES = st.recursive(
    _one_of(SCALARS) | _decimals() | _enums(),
    lambda types: _arrays(types) | _maps(types) | _structs(types),
    max_leaves=6,
)


@st.composite
def typed_values(draw):
    """(DDL, a value for `json.dumps`, what `array.to_pylist(maps_as_pydicts="strict")` must hold).

    The value is never None at the top. Decimals travel as strings, and instants come back in UTC.
    """
    ddl, pairs = draw(TYPES)
    return ddl, *draw(pairs)
