"""The types that hold one value."""

import base64
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import Any

import pyarrow as pa

from aiquery.datatypes.answer_text import preview
from aiquery.datatypes.result_type import Mismatch, ResultType, quote_text
from aiquery.errors import SetupError
from aiquery.jsontext import to_json

_NUMBER = re.compile(r"\s*[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d{1,9})?\s*", re.ASCII)
# fromisoformat alone takes week dates, and any character between the date and the time.
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:|$)", re.ASCII)
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}


def _as_decimal(value: Any) -> Decimal | None:
    """A finite number, from a number or its text. A boolean is not one."""
    if type(value) is float:
        value = repr(value)
    if type(value) in (int, Decimal) or (type(value) is str and _NUMBER.fullmatch(value)):
        number = Decimal(value)
        if number.is_finite():
            return number
    return None


def _as_exact(value: Any, ddl: str) -> Decimal | None:
    """In a reply's own JSON, an integer of more than 64 bits is decoded as a float."""
    if type(value) is float and abs(value) >= 2**53:
        raise Mismatch(f"{ddl} (with all its digits, which this float may have lost)", value)
    return _as_decimal(value)


class TextType(ResultType):
    arrow = pa.string()
    ddl = "STRING"
    is_text = True

    def schema(self) -> dict[str, Any]:
        return {"type": "string"}

    def canonical(self, value: Any) -> str:
        try:
            if isinstance(value, str):
                value.encode()  # Arrow cannot hold a lone surrogate
                return value
            if value is not None:  # any other value is kept as its JSON text, as from_json does
                json.dumps(value, allow_nan=False, default=str)  # orjson would write NaN as null
                return str(value) if type(value) is int else to_json(value, is_answer=True).decode()
        except (ValueError, TypeError, RecursionError):
            pass
        raise Mismatch("STRING (valid Unicode)", value)


class EnumType(ResultType):
    arrow = pa.string()

    def __init__(self, labels: Iterable[str]) -> None:
        self._labels = dict.fromkeys(labels)
        if not self._labels or not all(isinstance(label, str) for label in self._labels):
            raise SetupError(f"Give at least one label, and only strings; got {preview(list(self._labels))}.")
        self.ddl = f"ENUM({', '.join(map(quote_text, self._labels))})"
        counts = Counter(map(self._fold, self._labels))
        self._by_fold = {self._fold(label): label for label in self._labels if counts[self._fold(label)] == 1}

    @staticmethod
    def _fold(label: str) -> str:
        return label.strip().casefold()

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": list(self._labels)}

    def is_label(self, text: str) -> bool:
        return text in self._labels

    def canonical(self, value: Any) -> str:
        if isinstance(value, str | int | float | Decimal):
            text = value if isinstance(value, str) else preview(value)
            if text in self._labels:
                return text
            if (label := self._by_fold.get(self._fold(text))) is not None:
                return label
        raise Mismatch(f"one of {preview(list(self._labels))}", value)


class BooleanType(ResultType):
    arrow = pa.bool_()
    ddl = "BOOLEAN"

    def schema(self) -> dict[str, Any]:
        return {"type": "boolean"}

    def canonical(self, value: Any) -> bool:
        truth = _TRUTHS.get(value.strip().lower()) if isinstance(value, str) else value
        if isinstance(truth, bool):
            return truth
        raise Mismatch(self.ddl, value)


class IntegerType(ResultType):
    def __init__(self, ddl: str, arrow: pa.DataType) -> None:
        self.ddl, self.arrow = ddl, arrow
        self._limit: int = 2 ** (arrow.bit_width - 1)

    def schema(self) -> dict[str, Any]:
        return {"type": "integer"}

    def canonical(self, value: Any) -> int:
        number = value if type(value) is int else _as_exact(value, self.ddl)
        if number is not None and -self._limit <= number < self._limit and number == int(number):
            return int(number)
        raise Mismatch(f"{self.ddl} (a whole number from {-self._limit} to {self._limit - 1})", value)


class FloatType(ResultType):
    def __init__(self, ddl: str, arrow: pa.DataType) -> None:
        self.ddl, self.arrow = ddl, arrow
        # The least magnitude that rounds to infinity.
        self._overflow = 2.0**128 - 2.0**103 if arrow == pa.float32() else float("inf")

    def schema(self) -> dict[str, Any]:
        return {"type": "number"}

    def canonical(self, value: Any) -> float:
        number = value if type(value) is float else _as_decimal(value)
        if number is not None and abs(rounded := float(number)) < self._overflow:
            return rounded
        raise Mismatch(f"{self.ddl} (a finite number in its range)", value)


class DecimalType(ResultType):
    needs_conversion = True

    def __init__(self, precision: int, scale: int) -> None:
        self.ddl = f"DECIMAL({precision},{scale})"
        self.arrow = pa.decimal128(precision, scale)
        self._digits = f"at most {precision - scale} digits before the point and {scale} after it"
        self._step = Decimal(f"1e-{scale}")
        self._exact = Context(prec=precision, traps=[Inexact, InvalidOperation])

    def schema(self) -> dict[str, Any]:
        return {"type": "number", "description": f"A number with {self._digits}"}

    def canonical(self, value: Any) -> str:
        if (number := _as_exact(value, self.ddl)) is not None:
            with suppress(ArithmeticError):
                return format(self._exact.quantize(number, self._step), "zf")
        raise Mismatch(f"{self.ddl} ({self._digits})", value)

    def to_python(self, value: str) -> Decimal:
        return Decimal(value)


class DateType(ResultType):
    arrow = pa.date32()
    ddl = "DATE"
    needs_conversion = True

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "format": "date"}

    def canonical(self, value: Any) -> str:
        if isinstance(value, str) and _ISO_START.match(value):
            with suppress(ValueError):
                return date.fromisoformat(value).isoformat()
        raise Mismatch("DATE (such as 2024-12-31)", value)

    def to_python(self, value: str) -> date:
        return date.fromisoformat(value)


class TimestampType(ResultType):
    needs_conversion = True

    def __init__(self, *, zoned: bool) -> None:
        self._zone = UTC if zoned else None
        self._example = "2024-12-31T23:59:00Z" if zoned else "2024-12-31T23:59:00, with no zone"
        self.ddl = "TIMESTAMP" if zoned else "TIMESTAMP_NTZ"
        self.arrow = pa.timestamp("us", "UTC" if zoned else None)

    def schema(self) -> dict[str, Any]:
        if self._zone:
            return {"type": "string", "format": "date-time"}
        # The date-time format would make the model invent a zone.
        return {"type": "string", "description": f"A date and time such as {self._example}"}

    def canonical(self, value: Any) -> str:
        if isinstance(value, str) and _ISO_START.match(value):
            with suppress(ValueError, OverflowError):
                moment = datetime.fromisoformat(value)
                if not moment.utcoffset():
                    return moment.replace(tzinfo=self._zone).isoformat()
                if self._zone:
                    return moment.astimezone(UTC).isoformat()
        raise Mismatch(f"{self.ddl} (such as {self._example})", value)

    def to_python(self, value: str) -> datetime:
        return datetime.fromisoformat(value)


class BinaryType(ResultType):
    arrow = pa.binary()
    ddl = "BINARY"
    needs_conversion = True

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "description": "Bytes in base64"}

    def canonical(self, value: Any) -> str:
        if isinstance(value, str):
            with suppress(ValueError):
                self.to_python(value)
                return value
        raise Mismatch("BINARY (base64 text)", value)

    def to_python(self, value: str) -> bytes:
        return base64.b64decode(value, validate=True)


STRING: ResultType = TextType()


def enum_of(labels: Iterable[str]) -> ResultType:
    """A string that is one of `labels`.

    >>> enum_of(["spam", "ham"]).read("Spam.")
    'spam'
    """
    return EnumType(labels)
