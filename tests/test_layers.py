"""What import-linter cannot see."""

import re
from pathlib import Path

import aiquery

ASKS_FOR_THE_ENGINE = re.compile(
    r"""(==|!=|\bin\b) *\(?["'](duckdb|spark|connect)["']|isinstance\(.*(duckdb\.|DuckDBPy|SparkSession|DataFrame)"""
)


def test_nothing_above_the_adapters_asks_which_engine_it_has():
    assert ASKS_FOR_THE_ENGINE.search('if engine.name == "spark":')
    files = Path(aiquery.__file__).parent.rglob("*.py")
    assert [
        line for f in files for line in f.read_text().splitlines() if ASKS_FOR_THE_ENGINE.search(line)
    ] == []
