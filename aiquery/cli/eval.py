"""`aiquery eval`."""

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from aiquery.cli.session import ConfigOption, EngineOption, RunOption, TraceOption, registered
from aiquery.errors import SetupError, excerpt

if TYPE_CHECKING:
    from aiquery.evaluation import Evaluation


def evaluate(
    data: Annotated[Path, typer.Argument(help="A .csv, .tsv, .jsonl, .json or .parquet file.")],
    endpoint: Annotated[
        list[str] | None,
        typer.Option("--endpoint", "-e", help="An endpoint to evaluate. The first is the baseline."),
    ] = None,
    variants: Annotated[
        Path | None,
        typer.Option(help="A TOML file with a table for each variant: endpoint, prompt and so on."),
    ] = None,
    request: Annotated[str, typer.Option(help="The column to send.")] = "question",
    expected: Annotated[
        str | None, typer.Option(help="The column of right answers. By default answer.")
    ] = None,
    key: Annotated[str | None, typer.Option(help="The column that tells rows apart. By default id.")] = None,
    scorer: Annotated[
        list[str] | None,
        typer.Option(
            "--scorer", "-s", help="[name=]kind[@endpoint][:argument], as often as needed. By default exact."
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(help="The calls for each row and variant.")] = 1,
    fail_under: Annotated[
        list[str] | None,
        typer.Option(help="Exit with status 1 if a variant's mean is below this.", metavar="[SCORER=]MEAN"),
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write the HTML report here.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the rows to a .parquet, .csv or .jsonl file.")
    ] = None,
    engine: EngineOption = "duckdb",
    config: ConfigOption = None,
    run: RunOption = None,
    trace: TraceOption = None,
) -> None:
    """Score endpoints over a file of questions, and compare them."""
    import duckdb

    from aiquery.cli import results
    from aiquery.cli.datasets import read_dataset
    from aiquery.evaluation.scoring import named_scorers

    scorers = named_scorers(scorer or "exact")
    floors = _floors(fail_under or [], list(scorers))
    listed: list[Any] = [*(endpoint or []), *(_read_variants(variants) if variants else [])]
    if not listed:
        raise SetupError("There is nothing to evaluate. Pass --endpoint NAME, or --variants FILE.")
    table = read_dataset(data, request, expected or "answer")
    for path in filter(None, (report, output)):
        if path.exists() and os.path.samefile(path, data):
            raise SetupError(f"{path} holds the questions. Write to another file.")
    if report:
        results.check_folder(report)
    if output:
        results.check_writable(output)

    with registered(engine, config, run, trace) as ai:
        result = ai.evaluate(table, listed, request, expected, key, scorers, repeats)
        print(result)  # first, so that a file that cannot be written does not cost the figures
        if output:
            results.write(duckdb.connect().from_arrow(result.to_arrow_reader()), output)
        if report:
            result.report(report)
    if shortfalls := _shortfalls(result, floors):
        sys.exit("\n".join(f"aiquery: {shortfall}" for shortfall in shortfalls))


def _read_variants(path: Path) -> list[dict[str, Any]]:
    from aiquery.settings import read_toml

    tables = read_toml(path)
    if not all(isinstance(table, dict) for table in tables.values()):
        raise SetupError(
            f'{path} needs a table for each variant, such as [terse] with endpoint = "bot" under it.'
        )
    return [{"name": name} | table for name, table in tables.items()]


def _floors(options: list[str], scorers: list[str]) -> dict[str, float]:
    """A scorer's own floor wins over the one for all."""
    floors: dict[str, float] = {}
    for option in sorted(options, key=lambda option: "=" in option):
        name, _, text = option.rpartition("=")
        try:
            floor = float(text)
        except ValueError:
            floor = math.nan
        if not math.isfinite(floor) or (name and name not in scorers):
            raise SetupError(
                f"--fail-under takes a mean such as 0.9, or {scorers[0]}=0.9 for one scorer, not '{excerpt(option)}'."
            )
        floors |= dict.fromkeys([name] if name else scorers, floor)
    return floors


def _shortfalls(result: "Evaluation", floors: dict[str, float]) -> list[str]:
    """Unscored rows count as misses here, so that a broken scorer cannot pass the gate."""
    import numpy as np

    rows, shortfalls = result.to_arrow(), []
    for scorer, floor in floors.items():
        scores = np.asarray(rows[scorer]).reshape(len(result.variants), -1)
        miss = np.nanmin(scores, initial=0)
        for variant, own in zip(result.variants, scores, strict=True):
            mean, count = np.nan_to_num(own, nan=miss).mean(), np.isnan(own).sum()
            if mean < floor and not math.isclose(mean, floor):
                unscored = f", with {count:,} unscored rows as misses" if count else ""
                shortfalls.append(
                    f"{excerpt(variant)} has {mean:.6g} on {scorer}{unscored}, which is under {floor:g}."
                )
    return shortfalls
