"""`aiquery sql`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from aiquery.cli.session import ConfigOption, EngineOption, RunOption, TraceOption, registered
from aiquery.errors import BudgetError, SetupError, own_error

if TYPE_CHECKING:
    from aiquery.registration import Registration


def sql(
    query: Annotated[str | None, typer.Argument(help="One or more SQL statements.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", help="Read the SQL from this file.")] = None,
    engine: EngineOption = "duckdb",
    config: ConfigOption = None,
    format: Annotated[
        Literal["table", "csv", "json"], typer.Option(help="How results are printed.")
    ] = "table",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="Write the last result to a .parquet, .csv or .jsonl file."),
    ] = None,
    run: RunOption = None,
    retry_unknown: Annotated[
        bool,
        typer.Option(
            "--retry-unknown", help="Also send an agent the run's rows that it may have run already."
        ),
    ] = False,
    trace: TraceOption = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Show the planned SQL, and send nothing.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the calls, and send nothing.")] = False,
) -> None:
    """Run SQL with ai_query and the other functions."""
    from aiquery.cli import results
    from aiquery.settings import read_text
    from aiquery.udfs import DIALECTS

    if (query is None) == (file is None):
        raise SetupError("Give the SQL either as an argument or with -f FILE.")
    if retry_unknown and run is None:
        raise SetupError("--retry-unknown resumes a run. Name it with --run.")
    if not (statements := DIALECTS[engine].statements(read_text(file) if file else query or "")):
        raise SetupError("The SQL is empty.")
    if explain or dry_run:
        return preview(statements, engine, config, run, explain, dry_run)
    if output:
        results.check_writable(output)
    with registered(engine, config, run, trace, retry_unknown) as ai:
        for number, statement in enumerate(statements, 1):
            relation = ai.engine.to_duckdb(ai.sql(statement))
            if output and number == len(statements):
                results.write(relation, output)
            elif relation is not None:
                results.show(relation, format)


def preview(
    statements: list[str], engine: str, config: Path | None, run: str | None, explain: bool, estimate: bool
) -> None:
    """Earlier statements are executed only where they make no call and leave nothing behind."""
    from aiquery.runtime.journal import FILE_NAME
    from aiquery.settings import load_settings
    from aiquery.udfs import DIALECTS

    run = run if (load_settings(config, {}).state_dir / FILE_NAME).exists() else None
    no_calls: dict[str, Any] = {"max_calls": 0} if DIALECTS[engine].set_up_may_call else {}
    with registered(engine, config, run, **no_calls) as ai:
        for number, statement in enumerate(statements, 1):
            if number < len(statements) and _only_sets_up(ai, statement):
                try:
                    ai.connection.sql(statement)
                    continue
                except Exception as error:
                    if not isinstance(own_error(error), BudgetError):
                        raise
            if explain:
                print(f"{ai.explain(statement)};")
            if estimate:
                print(f"{'-- ' if explain else ''}{ai.estimate(statement)}")


def _only_sets_up(ai: "Registration", statement: str) -> bool:
    """Whether a preview may execute this statement, for the sake of those after it."""
    import sqlglot

    try:
        words = [token.text.upper() for token in sqlglot.tokenize(statement, ai.engine.name)]
    except sqlglot.TokenError:
        return False
    if not ai.engine.dialect.sets_up.match(" ".join(words)):
        return False
    calls = ai.estimate(statement).calls
    if calls is not None:
        return calls == 0
    writes_a_call = any(name in statement.lower() for name in ai.runtime.signatures)
    return not writes_a_call or bool({"MACRO", "FUNCTION"} & set(words[:5]))
