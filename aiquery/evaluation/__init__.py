"""Batch evaluation: score agents over a table, compare them, and see why.

data -> cases -> ai_invoke -> scorers -> Evaluation -> summary, comparison, report
"""

from aiquery.evaluation.comparison import Comparison
from aiquery.evaluation.engine_scorers import Judge, Similarity, Sql
from aiquery.evaluation.result import Evaluation
from aiquery.evaluation.scorers import Contains, Exact, JsonFields, Normalized, Numeric, Regex, Tools
from aiquery.evaluation.variants import Variant

__all__ = [
    "Comparison",
    "Contains",
    "Evaluation",
    "Exact",
    "JsonFields",
    "Judge",
    "Normalized",
    "Numeric",
    "Regex",
    "Similarity",
    "Sql",
    "Tools",
    "Variant",
]
