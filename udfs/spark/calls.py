"""What the driver knows of each call in a plan: which DataFrame it belongs to, and which rows it gets.

A UDF's task cannot tell that. Under a union, a coalesce, a product or the sampling for a sort, it does not even have
the number of its rows' partition. So a rule of ours in Spark's optimizer tells it: see `RowNumbers.java`.
"""

import contextlib
import functools
import re
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from ..contract import Binding, Task

# Not a lone expression, as in `expr(...)`, which shows nothing of the query around it.
_A_STATEMENT = re.compile(
    r"(?is)(\s|\(|--.*?\n|/\*.*?\*/)*(SELECT|WITH|FROM|INSERT|CREATE|CACHE|MERGE|UPDATE)\s"
)
_NO_MARKERS = re.compile(r"""(?s)'(\\.|[^'\\])*'|"(\\.|[^"\\])*"|`[^`]*`|--[^\n]*|/\*.*?\*/|::|[\w)\]]:""")


@dataclass(frozen=True)
class Source:
    """What a worker knows of its rows."""

    execution: str
    stream: str | None
    batch: str | None
    stage: int
    call: int
    first_copy: int
    """The same call, where the plan has it several times for these rows."""
    is_copy: bool
    is_cut: bool
    partition: int


class Calls:
    def __init__(self, spark: Any) -> None:
        self._spark = spark
        self._rule = _rule_class(spark.sparkContext._gateway).newInstance()
        self._methods = spark._jsparkSession.experimental()
        self._set_rules([*self._rules(), self._rule])
        self._name = secrets.token_hex(4)
        self._results: dict[int, tuple[str, str | None]] = {}
        self._sites: dict[int, int] = {}
        self._building = threading.local()
        self._layout = functools.lru_cache(maxsize=256)(self._partition_counts)

    def add(self, call: int, binding: Binding, analysis: Any, text: str | None) -> None:
        """The calls that one `analysis` meets are one result."""
        number = self._rule.add(call, binding.call if binding.per_row else "", analysis)
        result = getattr(self._building, "result", None) or f"{self._name} {number}"
        is_whole = text and _A_STATEMENT.match(text) and not re.search(r"\?|:\w", _NO_MARKERS.sub("", text))
        self._results[call] = result, text if is_whole else None

    @contextlib.contextmanager
    def building(self, result: str) -> Iterator[None]:
        self._building.result = result
        try:
            yield
        finally:
            self._building.result = None

    def task(self, source: Source) -> Task:
        result, text = self._results[source.call]
        # A later query may drop the first copy, and the others are still the same call.
        site = self._sites.setdefault(source.call, self._sites.get(source.first_copy, source.first_copy))
        is_streamed = source.batch is not None
        return Task(
            source.execution,
            f"{result} {source.execution}" if is_streamed else result,
            text=None if is_streamed else text,
            series=f"{source.stream}:{source.batch}" if is_streamed else "",
            site=str(site),
            partition=source.partition,
            reading=None if source.is_copy else secrets.token_hex(4),
            layout=self._layout(source.stage),
            reads_clock=self._reads_clock(source.execution),
            is_cut=source.is_cut or source.is_copy,
        )

    def close(self) -> None:
        self._set_rules([rule for rule in self._rules() if not rule.equals(self._rule)])

    def _rules(self) -> list[Any]:
        rules = self._methods.extraOptimizations()
        return [rules.apply(index) for index in range(rules.size())]

    def _set_rules(self, rules: list[Any]) -> None:
        getattr(self._methods, "extraOptimizations_$eq")(self._spark._jvm.PythonUtils.toSeq(rules))

    def _reads_clock(self, execution: str) -> bool:
        return execution.isdecimal() and bool(self._rule.readsClock(int(execution)))

    def _partition_counts(self, stage: int) -> frozenset[int]:
        return frozenset(self._rule.partitionCounts(self._spark.sparkContext._jsc.sc(), stage))


@functools.cache
def _rule_class(gateway: Any) -> Any:
    compiler = gateway.jvm.org.codehaus.janino.SimpleCompiler()
    compiler.setTargetVersion(8)
    compiler.cook(files(__package__).joinpath("RowNumbers.java").read_text())
    return compiler.getClassLoader().loadClass("aiquery.RowNumbers")
