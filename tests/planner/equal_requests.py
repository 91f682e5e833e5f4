"""Makes random queries that show whose answer each row has, over `t(id, q)`, in which many requests are equal.

Each gives rows of `(branch, id, q, a, b)`. `a` and `b` are one call written twice, and NULL where a CASE skips it.
"""

import random
from dataclasses import dataclass

IDS = range(24)
REQUESTS = {i: f"q{i % 5}" if i % 3 else f"only{i}" for i in IDS}
CHEAP = {"true": lambda i: True, "id % 2 = 0": lambda i: i % 2 == 0, "id > 5": lambda i: i > 5}


@dataclass
class Branch:
    """One SELECT with calls, and what its rows have to be."""

    keeps: object
    """Of the ids, by the conditions without calls."""
    wants_success: object
    """The ids that are kept only if their call succeeds."""
    shows: tuple
    """The ids for which `a`, and `b`, show the call."""


class EqualRequests:
    def __init__(self, seed, engine):
        self.random = random.Random(seed)
        self.on_duckdb = engine == "duckdb"
        self.definitions = []
        self.branches = []
        self.is_whole = True
        """Whether every row of each branch is in the result."""
        self.in_a_function = self.pick(False, False, True)
        if self.in_a_function:
            call = "ai_query('bot', x, failOnError => false)"
            body = f"coalesce({call}.result, {call}.errorMessage)" if self.pick(0, 1) else f"{call}.result"
            head = (
                f"{self.pick('', 'TEMP')} MACRO ask_{seed}(x) AS"
                if self.on_duckdb
                else f"TEMP FUNCTION ask_{seed}(x STRING) RETURNS STRING RETURN"
            )
            self.definitions.append(f"CREATE OR REPLACE {head} coalesce({body}, 'failed')")
        self.seed = seed
        self.sql = self.around(self.rows())

    def pick(self, *choices):
        return self.random.choice(choices)

    def call(self):
        """An answer, which has a `#`, or some text without one for a failure."""
        if self.in_a_function:
            return f"ask_{self.seed}(q)"
        request = self.pick("q", "t.q", "request => q")
        return f"coalesce(ai_query('bot', {request}, failOnError => false).result, 'failed')"

    def select(self):
        is_written_once = self.pick(False, True)
        call = (lambda: "r") if is_written_once else self.call
        cheap, guard, *shown = (self.pick("true", "true", *CHEAP) for _ in range(4))
        condition, wants_success = self.pick(
            ("true", lambda i: False),
            (f"{call()} LIKE '%#%'", CHEAP["true"]),
            (f"(NOT ({guard}) OR {call()} LIKE '%#%')", CHEAP[guard]),
        )
        a, b = (call() if c == "true" else f"CASE WHEN {c} THEN {call()} END" for c in shown)
        self.branches.append(Branch(CHEAP[cheap], wants_success, tuple(map(CHEAP.get, shown))))
        where = " AND ".join(self.random.sample([cheap, condition], 2))
        table = f"(SELECT id, q, {self.call()} AS r FROM t) t" if is_written_once else "t"
        return (
            f"SELECT {len(self.branches) - 1} AS branch, id, q, {a} AS a, {b} AS b FROM {table} WHERE {where}"
        )

    def rows(self):
        sql = self.select() if self.pick(1, 1, 0) else f"{self.select()} UNION ALL {self.select()}"
        if self.pick(0, 0, 1):
            temporary = self.pick("", "TEMP") if self.on_duckdb else "TEMP"
            self.definitions.append(f"CREATE OR REPLACE {temporary} VIEW asked_{self.seed} AS {sql}")
            return f"SELECT * FROM asked_{self.seed}"
        return sql

    def around(self, sql):
        shape = self.pick("as it is", "sorted", "sorted", "read twice", "split", "limited", "filtered")
        self.is_whole = shape not in ("limited", "filtered")
        return {
            "as it is": sql,
            "sorted": f"SELECT * FROM ({sql}) s ORDER BY a, b, id",
            "read twice": f"WITH s AS ({sql}) SELECT branch, id, x.q, x.a, y.b FROM s x JOIN s y USING (branch, id)",
            "split": f"WITH s AS ({sql}) SELECT * FROM s WHERE id < 9 UNION ALL SELECT * FROM s WHERE id >= 9",
            "limited": f"SELECT * FROM ({sql}) s ORDER BY id DESC, branch LIMIT 7",
            "filtered": f"SELECT * FROM ({sql}) s WHERE id % 4 <> 1 AND (a LIKE '%#%' OR id < 12)",
        }[shape]
