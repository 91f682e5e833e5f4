"""The queries that are running on a connection, as far as a function inside them can know them."""

import functools
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence

import duckdb

from ..contract import LABEL, Host, Signature, Task, Usage
from . import written
from .sites import Sites
from .written import Written

_QUERIES_KEPT = 64
# What a relation puts around its query to display it, or to write it somewhere.
_SAME_ROWS = re.compile(
    r'(?:WITH "__duckdb_s0" AS NOT MATERIALIZED \(\n|COPY \(|CREATE TABLE .*? AS |INSERT INTO .*? |)'
    r'SELECT \* FROM \(\n(?P<query>(?s:.*))\n\) AS "unnamed_relation_\w+"'
    r'(?:\n\)\nSELECT \* FROM "__duckdb_s0" AS "\w+" LIMIT 10000|\) TO .*|)'
)
# How it reads a table that is a Python variable.
_VARIABLE = re.compile(
    r'(?:WITH )?(?:\w+|"[^"]+") AS NOT MATERIALIZED \(\nSELECT \* FROM "__duckdb_source_\w+"\n\),?\n'
)
_PIVOT_TYPE = re.compile(r"__pivot_enum_[\w-]+")
_MADE_UP_NAME = re.compile(r"(?<=unnamed_relation_)\w+|(?<=__pivot_enum_)[\w-]+")


class Query:
    def __init__(self, number: int, text: str, pivot: str | None, prefix: str, udf: str) -> None:
        self.pivot = pivot
        """A PIVOT without IN is several queries over the same rows. This names them together."""
        self.number = number
        self.finds_pivot_columns = text.startswith('CREATE OR REPLACE TEMP TYPE "__pivot_enum_')
        self._text, self._prefix, self._udf = text, prefix, udf
        self._lock = threading.Lock()
        self._sites: dict[str, Sites] = {}
        self._plan: object = None

    def task(self, execution: str, is_labelled: bool) -> Task:
        """The rows of an `ai.sql` result are cut where the query does more than read it."""
        is_cut = is_labelled and (LABEL not in self._text or '"__duckdb_s0"' in self._bare_text)
        text = None if self._has_parameters else self._bare_text
        return Task(execution, self.pivot, str(self.number), text, is_cut=is_cut)

    def sites(self, usage: Usage, call: str, host: Host) -> Sites:
        """Those whose calls ask the same of a row."""
        with self._lock:
            if call not in self._sites:
                signature = host.signatures[usage.function]
                endpoint = json.loads(usage.constants).get(signature.parameters[0].name)
                find = functools.partial(self._written, signature, endpoint)
                is_hidden = signature.name not in self._text.lower()
                may_repeat = _inlines_twice(self._text if is_hidden else _VARIABLE.sub("", self._text))
                may_repeat |= is_hidden and LABEL in usage.columns
                self._sites[call] = Sites(call, host, find, may_repeat)
            return self._sites[call]

    def read_plan(self, plan: str) -> None:
        self._plan = json.loads(plan)

    def _written(self, signature: Signature, endpoint: str | None, count: int) -> Sequence[Written] | None:
        """At least `count` calls, or else none. None if it takes the plan to find them."""
        if self._plan is not None:
            found = written.in_plan(self._plan, self._udf + "submit", signature, endpoint)
            return found if len(found) >= count else ()
        found = written.in_text(self._text, self._prefix, signature, endpoint)
        return found if len(found) >= count else None

    @functools.cached_property
    def _has_parameters(self) -> bool:
        data = self._text.encode()
        starts = (data[start : start + 2] for start, _ in duckdb.tokenize(self._text))
        return any(re.match(rb"\?|\$\w", start) for start in starts)

    @functools.cached_property
    def _bare_text(self) -> str:
        wrapped = _SAME_ROWS.fullmatch(text := _VARIABLE.sub("", self._text))
        return _MADE_UP_NAME.sub("", wrapped["query"] if wrapped else text)


def _inlines_twice(text: str) -> bool:
    """Whether a CTE is computed anew for each of several readers, as a relation is that a query uses twice."""
    names = re.findall(r'(\w+)"? AS NOT MATERIALIZED', text, re.IGNORECASE)
    return any(len(re.findall(rf"\b{name}\b(?!\.)", text, re.IGNORECASE)) > 2 for name in names)


class Queries:
    def __init__(self, prefix: str, udf: str) -> None:
        self._prefix, self._udf = prefix, udf
        self._lock = threading.Lock()
        self._queries: OrderedDict[int, Query] = OrderedDict()

    def begin(self, number: int, text: str) -> Query:
        with self._lock:
            if number not in self._queries:
                pivot = self._pivot_of(number, text)
                self._queries[number] = Query(number, text, pivot, self._prefix, self._udf)
                if len(self._queries) > _QUERIES_KEPT:
                    self._queries.popitem(last=False)
            return self._queries[number]

    def __getitem__(self, number: int) -> Query:
        return self._queries[number]

    def _pivot_of(self, number: int, text: str) -> str | None:
        """DuckDB makes a type of each ON column's values, and then runs the query that uses those types."""
        if not (names := _PIVOT_TYPE.findall(text)):
            return None
        before = next(reversed(self._queries.values()), None)
        if before and before.finds_pivot_columns and number <= before.number + len(names):
            return before.pivot
        return str(names[0])
