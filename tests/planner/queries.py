"""Makes random queries over `t(id, k, q, "odd name")` and `u(id, q, label)`."""

import random

REQUEST_FORMS = ("{t}q", "{t}q", "{t}q || '!'", "{t}{odd}", "upper({t}q)", "concat('n', {t}id)")


class Queries:
    def __init__(self, seed, engine):
        self.random = random.Random(seed)
        self.odd = '"odd name"' if engine == "duckdb" else "`odd name`"
        self.endpoint = self.pick("model", "bot")
        self.fails = self.pick(False, False, True)
        """Whether the server is to fail some rows."""
        self.may_cost_more = False
        """Whether it has a shape for which docs/planner.md allows more calls than the plain query makes."""

    def pick(self, *choices):
        return self.random.choice(choices)

    def call(self, table=""):
        request = self.pick(*REQUEST_FORMS).format(t=table, odd=self.odd)
        if self.fails:
            return f"ai_query('{self.endpoint}', {request}, failOnError => false).result"
        return self.pick(
            f"ai_query('{self.endpoint}', {request})",
            f"AI_QUERY('{self.endpoint}', request => {request})",
            f"ai_query('{self.endpoint}', {request}, failOnError => false).result",
        )

    def cheap(self, table=""):
        return self.pick(
            "{t}id % 3 = 0",
            "{t}k IS NOT NULL",
            "{t}id BETWEEN 2 AND 9",
            "{t}k <> 1",
            "{t}id > ?",
            "({t}k = 0 OR {t}id < 4)",
        ).format(t=table)

    def costly(self, table=""):
        test = f"{self.call(table)} " + self.pick(
            "LIKE '%1%'", "> 'echo: q3'", "IS NOT NULL", "IN ('echo: q2', 'x')"
        )
        return self.pick(test, test, f"NOT ({test})", f"({self.cheap(table)} OR {test})")

    def value(self, table=""):
        call, cheap = self.call(table), self.cheap(table)
        return self.pick(
            call,
            call,
            f"upper({call}) || {table}q",
            f"CASE WHEN {cheap} THEN {call} END",
            f"CASE WHEN {cheap} THEN 'a' WHEN {self.costly(table)} THEN 'b' ELSE {call} END",
            f"CASE {table}k WHEN 1 THEN {call} WHEN 2 THEN 'two' ELSE {call} END",
            f"coalesce({table}{self.odd}, {call})",
            f"if({cheap}, 'no', {call})",
        )

    def where(self, table="", costly=True, inner=False):
        conditions = [self.cheap(table) for _ in range(self.pick(0, 1, 1, 2))]
        if costly and self.pick(0, 0, 1):
            conditions.append(self.costly(table))
            in_a_branch = conditions[-1].startswith("(")
            self.may_cost_more |= in_a_branch or (inner and self.endpoint == "model")
        self.random.shuffle(conditions)
        return " WHERE " + " AND ".join(conditions) if conditions else ""

    def ending(self, *keys):
        order = " ORDER BY " + ", ".join(f"{key}{self.pick('', ' DESC')}" for key in keys)
        return order + self.pick("", " LIMIT 3", " LIMIT 4 OFFSET 2")

    def asked(self):
        return f"SELECT {self.pick('*', 'id, k')}, {self.value()} AS r FROM t{self.where(inner=True)}"

    def query(self):
        """Its order is total, so both versions have to give the same list."""
        shape = self.pick(
            self.flat,
            self.flat,
            self.joined,
            self.nested,
            self.with_cte,
            self.grouped,
            self.windowed,
            self.united,
        )
        sql = shape()
        return sql, [self.random.randrange(6) for _ in range(sql.count("?"))] or None

    def flat(self):
        items = f"id, {self.value()} AS r, " + self.pick(
            "k", self.odd, "t.q", "k + 1", f"{self.value()} AS s"
        )
        return f"SELECT {items} FROM t{self.where()}" + self.ending(
            *self.pick(["id"], ["1"], ["r", "id"], ["k", "t.id"])
        )

    def joined(self):
        items = self.pick("*", "a.*", "a.id, b.id, label", "b.q, a.q")
        join = self.pick("JOIN", "LEFT JOIN", "FULL JOIN")
        tables = f"t a {join} u b ON a.k = b.id"
        return f"SELECT {items}, {self.value('a.')} AS r FROM {tables}{self.where('a.')}" + self.ending(
            "a.id", "b.id"
        )

    def nested(self):
        where = self.pick(self.where(costly=False), " WHERE r LIKE '%1%' AND id > 1")
        return f"SELECT {self.pick('*', 'id, r', 'id')} FROM ({self.asked()}) s{where}" + self.ending("id")

    def with_cte(self):
        reader = self.pick(
            f"SELECT * FROM s{self.where(costly=False)}" + self.ending("id"),
            f"SELECT s.id, r, label FROM s LEFT JOIN u ON s.k = u.id{self.where('s.', False)}"
            + self.ending("s.id"),
            f"SELECT s.id, r, u.id FROM u LEFT JOIN s ON s.k = u.id{self.where('s.', False)}"
            + self.ending("1", "3"),
            "SELECT id, r FROM s WHERE id < 3 AND k IN (SELECT k FROM s WHERE r IS NOT NULL)"
            + self.ending("id"),
            "SELECT k, max(r) AS m FROM s WHERE id > 2 GROUP BY k" + self.ending("k"),
        )
        return f"WITH s AS ({self.asked()}) {reader}"

    def grouped(self):
        on_group = f"ai_query('{self.endpoint}', max(q), failOnError => false).result"
        return self.pick(
            f"SELECT k, {on_group}, count(*) AS n FROM t{self.where()} GROUP BY k HAVING count(*) > 1"
            + self.ending("n", "k"),
            f"SELECT k, {on_group} AS r FROM t{self.where()} GROUP BY ALL" + self.ending("k"),
            f"SELECT k, max({self.value()}) AS m FROM t{self.where()} GROUP BY 1" + self.ending("k"),
            f"SELECT {self.value()} AS r, count(*) FROM t{self.where()} GROUP BY 1" + self.ending("r"),
            f"SELECT DISTINCT {self.value()} AS r FROM t{self.where()}" + self.ending("r"),
        )

    def windowed(self):
        rank = "row_number() OVER (PARTITION BY k ORDER BY id)"
        return self.pick(
            f"SELECT id, {rank} AS n, {self.value()} AS r FROM t{self.where()}",
            f"SELECT id, CASE WHEN {rank} = 1 THEN {self.call()} END AS r FROM t{self.where()}",
            f"SELECT * FROM (SELECT id, k, {rank} AS n, {self.call()} AS r FROM t) s{self.where(costly=False)}",
            f"SELECT * FROM ({self.asked()} ORDER BY id LIMIT 6) s{self.where(costly=False)}",
        ) + self.ending("id")

    def united(self):
        other = f"SELECT id + 100, ai_query('{self.endpoint}', label, failOnError => false).result FROM u"
        return f"SELECT id, {self.value()} AS r FROM t{self.where()} UNION ALL {other}" + self.ending("id")
