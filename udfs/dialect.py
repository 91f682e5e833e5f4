"""How an engine spells SQL, and how it evaluates the calls in it."""

import re
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Data only, so that a version of an engine that differs is one `dataclasses.replace`."""

    sqlglot: str
    """The name under which sqlglot reads this SQL."""
    quote_mark: str
    parameter_mark: str
    """What a named parameter starts with."""
    parameter_key: Callable[[str], str]
    """Gives one key to the spellings that mean one parameter."""
    rename_columns: Callable[[str, list[str]], str]
    """From a subquery in brackets and quoted names, to a query whose columns have those names."""
    row_hash: Callable[[int, list[str]], str]
    """From a seed and columns of any type, to a 64-bit hash."""
    refuses_random: str
    """A template for an expression that the engine refuses to bind if `{}` is random."""
    limit_fence: str | None
    """A condition that is always true, and keeps a call from being moved back below a LIMIT. None if none is."""
    product_hint: str | None
    """A hint that keeps a subquery from being computed again for each partition of a cross join. None if none is."""

    misplaced: re.Pattern[str]
    """Matches the error for a query that is refused only for where a call stands, which a rewrite may mend."""
    unsteady: re.Pattern[str] | None
    """Matches SQL that gives other rows each time that one result is read. None if a result keeps its seeds."""
    sets_up: re.Pattern[str]
    """Matches the first words, in upper case, of a statement that leaves nothing outside a new session."""
    set_up_may_call: bool
    """Whether such a statement may evaluate a call that it does not show, as one that fills a table from a view."""

    tags_calls: bool
    """Whether a call knows its result only from an argument, so that views with calls have to be written out."""
    splits_calls: bool
    """Whether `f(...)` also comes in halves, `__f_submit` and `__f_collect`, between which rows can wait."""
    calls_anywhere: bool
    """Whether a per-row call may stand in an aggregate or a join condition."""
    skips_branches: bool
    """Whether a call in CASE, COALESCE, AND or OR is made only for the rows that reach it."""
    merges_filters: bool
    """Whether two filters with nothing between them become one, whose conditions are tried in any order."""
    merges_copies: bool
    """Whether the copies of a call become one by getting the very same rows, even after a GROUP BY."""
    outer_columns_anywhere: bool
    """Whether a correlated subquery may use the outer row's columns in any of its expressions."""
    functions_read_ctes: bool
    """Whether a CTE hides a table of the same name from the body of a user's function too."""
    fields_keep_case: bool
    """Whether `struct(a)` names its field as the table spells that column, whatever the query writes."""

    def statements(self, sql: str) -> list[str]:
        """Those of a script, without empty ones. Just `sql` if it cannot be read: the engine will say why."""
        import sqlglot

        try:
            tokens = sqlglot.tokenize(sql, self.sqlglot)
        except sqlglot.errors.SqlglotError:
            return [sql]
        statements, start, is_empty = [], 0, True
        for token in tokens:
            if token.token_type == sqlglot.TokenType.SEMICOLON:
                statements += [] if is_empty else [sql[start : token.start]]
                start = token.end + 1
            is_empty = token.token_type == sqlglot.TokenType.SEMICOLON
        return statements if is_empty else [*statements, sql[start:]]

    def quote(self, name: str) -> str:
        return self.quote_mark + name.replace(self.quote_mark, 2 * self.quote_mark) + self.quote_mark
