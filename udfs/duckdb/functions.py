"""Installs a host's functions on a DuckDB connection."""

import contextlib
import itertools
import json
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

import duckdb
import pyarrow as pa

from ..contract import LABEL, Binding, Host, Task, Usage
from ..engine import Functions, Options
from . import carriers, macros
from .queries import Queries
from .sites import Evaluation, Tokens


class DuckDBFunctions(Functions):
    """UDFs belong to the database, and macros to one connection. Nothing is written to its file."""

    def __init__(self, connection: Any, host: Host, options: Options) -> None:
        """The connection holds `options.keep` through its UDFs, which it frees when it is closed."""
        # Not weakly: an Arrow reader goes on without the connection's object, and would call UDFs that are freed.
        self._connection = connection
        self._host = host
        self._udf = f"__aiquery_{secrets.token_hex(4)}_"
        self._carrier = carriers.Carrier(signature.plain_type for signature in host.signatures.values())
        self._tokens = Tokens()
        self._queries = Queries(options.prefix, self._udf)
        self._planning: set[int] = set()
        self._sites = itertools.count()
        self._lock = threading.Lock()
        self._ids: dict[str, int] = {}
        self._usages: list[Usage] = []
        self._bindings: dict[Usage, Binding] = {}
        self._macros: list[str] = []
        self._epoch = self._cancelled_before = 0
        self._binding: dict[int, list[Usage]] = {}

        self._udfs: dict[str, tuple[Callable[..., Any], str, str]] = {
            "check": (self._check, "VARCHAR", "native"),
            "usage": (self._usage_id, "INTEGER", "native"),
            "per_row": (lambda text: self._bind(text).per_row, "BOOLEAN", "native"),
            "shape": (lambda text: self._carrier.shape(self._bind(text).result_type), "VARCHAR", "native"),
            # Only a type survives from binding to execution, so the site's number is a field's name.
            "site": (lambda _: json.dumps({f"site{next(self._sites)}": "INT"}), "VARCHAR", "native"),
            "token": (lambda rows: pa.array(self._tokens.take(len(rows))), "BIGINT", "arrow"),
            "epoch": (lambda _: self._epoch, "BIGINT", "native"),
            "each_row": (lambda values: values, "UBIGINT", "arrow"),
            "meet": (self._meet, "VARCHAR", "native"),
            "read_plan": (self._read_plan, "UBIGINT", "native"),
            "submit": (self._submit, "BLOB", "arrow"),
            "collect": (self._collect, self._carrier.sql, "arrow"),
        }
        for name, (function, result, kind) in self._udfs.items():
            connection.create_function(
                self._udf + name,
                _untyped(function, options.keep),
                None,
                result,
                type=kind,
                null_handling="special",
                # DuckDB runs any other UDF once for a vector of constants.
                side_effects=name == "each_row",
            )
        connection.execute(macros.PLACEHOLDER.format(udf=self._udf))
        for signature in host.signatures.values():
            for name, body in macros.macro_bodies(signature, options.prefix, self._udf).items():
                self._macros.append(name)
                connection.execute(f'CREATE OR REPLACE TEMP MACRO "{name}"{body}')
        connection.execute(macros.NULL_OF.format(udf=self._udf))

    def are_shared_with(self, connection: Any) -> bool:
        query = "SELECT 1 FROM duckdb_functions() WHERE function_name = ?"
        is_duckdb = isinstance(connection, duckdb.DuckDBPyConnection)
        return is_duckdb and bool(connection.execute(query, [self._udf + "submit"]).fetchall())

    @contextlib.contextmanager
    def only_binding(self) -> Iterator[list[Usage]]:
        """DuckDB evaluates some constants while it binds."""
        thread = threading.get_ident()
        with contextlib.ExitStack() as stack:
            if thread not in self._binding:
                stack.callback(self._binding.pop, thread)
            yield self._binding.setdefault(thread, [])

    def cancel(self) -> None:
        self.begin_new_statements()
        self._cancelled_before = self._epoch

    def begin_new_statements(self) -> None:
        self._epoch += 1

    def close(self) -> None:
        with contextlib.suppress(duckdb.Error):  # the connection may be closed already
            for name in [*self._macros, self._udf + "null_of"]:
                self._connection.execute(f'DROP MACRO IF EXISTS temp."{name}"')
            for name in self._udfs:
                self._connection.remove_function(self._udf + name)

    def _check(self, function: str, varying: str) -> str:
        if varying:
            raise self._host.signatures[function].not_constant(varying.split(",")[0])
        return '"INT"'

    def _usage_id(self, text: str) -> int:
        with self._lock:
            if text not in self._ids:
                function, constants, columns = json.loads(text)
                self._ids[text] = len(self._usages)
                self._usages.append(Usage(function, json.dumps(constants), tuple(filter(None, columns))))
            return self._ids[text]

    def _bind(self, text: str) -> Binding:
        usage = self._usages[self._usage_id(text)]
        self._binding.get(threading.get_ident(), []).append(usage)
        binding = self._bindings[usage] = self._host.bind(usage)
        return binding

    def _meet(self, query: int, text: str | None, usage_id: int, site: str) -> str | None:
        """Returns the query's text if its plan is needed, which DuckDB then gives to `_read_plan`."""
        usage = self._usages[usage_id]
        if text is None or self._only_binds() or not self._bindings[usage].per_row:
            return None
        sites = self._queries.begin(query, text).sites(usage, self._bindings[usage].call, self._host)
        if not sites.meet(site):
            return None
        self._planning.add(threading.get_ident())
        return text

    def _read_plan(self, query: int, plan: str | None) -> int:
        if plan is not None:
            self._planning.discard(threading.get_ident())
            self._queries[query].read_plan(plan)
        return query

    def _only_binds(self) -> bool:
        thread = threading.get_ident()
        return thread in self._binding or thread in self._planning

    def _submit(self, usages: Any, statements: Any, rows: Any, evaluations: Any) -> pa.Array:
        usage, statement = self._usages[usages[0].as_py()], statements[0].as_py()
        fields = evaluations[0].as_py()
        # Without a query, it is a table function's argument, which is read again when the query runs.
        if self._only_binds() or (fields and fields["query"] == macros.NO_QUERY):
            return pa.nulls(len(rows), pa.binary())
        execution = self._udf + statement
        if macros.epoch_of(statement) < self._cancelled_before:
            self._host.cancel(execution)
        arguments, tokens = rows.combine_chunks().flatten()
        batch = pa.RecordBatch.from_struct_array(arguments).select(usage.columns)
        if not self._bindings[usage].per_row:
            return pa.array(self._host.submit(usage, Task(execution), batch, False), pa.binary())
        evaluation, query = Evaluation(**fields), self._queries[fields["query"]]
        sites = query.sites(usage, self._bindings[usage].call, self._host)
        return sites.submit(usage, query.task(execution, LABEL in usage.columns), evaluation, batch, tokens)

    def _collect(self, usages: Any, statements: Any, tickets: Any) -> pa.Array:
        usage, statement = self._usages[usages[0].as_py()], statements[0].as_py()
        if self._only_binds():
            return self._carrier.carry(pa.nulls(len(tickets), pa.string()))
        return self._carrier.carry(self._host.collect(usage, self._udf + statement, tickets.to_pylist()))


def _untyped(function: Callable[..., Any], kept: object) -> Callable[..., Any]:
    """Hide the annotations, from which DuckDB would infer parameter types: ours take any."""

    def udf(*arguments: Any) -> Any:
        return function(*arguments)

    udf.__dict__["kept"] = kept
    return udf
