"""Figures and text as people read them, the same in the terminal, in notebooks and in the report."""

from typing import Any

from aiquery.endpoints.prices import dollars
from aiquery.evaluation.cases import text_of

NONE = "n/a"


def number(value: float | None, pass_or_fail: bool, change: bool = False) -> str:
    """A pass rate is a percentage, and its change is in points."""
    if value is None:
        return NONE
    digits = ".2g" if 0 < abs(value) < 0.001 else ",.3f"
    if change:
        return f"{100 * value:+.1f} points" if pass_or_fail else f"{value:+{digits}}"
    if pass_or_fail:  # 9,999 of 10,000 is not 100%
        return f"{min(value, 0.999) if value < 1 else value:.1%}"
    return f"{value:{digits}}"


def interval(low: float | None, high: float | None, pass_or_fail: bool, change: bool = False) -> str:
    if low is None or high is None:
        return NONE
    return " to ".join(number(bound, pass_or_fail, change).removesuffix(" points") for bound in (low, high))


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return NONE
    return f"{milliseconds:.0f} ms" if milliseconds < 999.5 else f"{milliseconds / 1000:,.1f} s"


def clipped(value: Any, length: int) -> str | None:
    if value is None:
        return None
    text = text_of(value)
    return text if len(text) <= length else f"{text[:length]}… [{len(text) - length:,} more characters]"


def summary_cells(line: dict[str, Any], pass_or_fail: bool) -> dict[str, str]:
    """A line of the summary, by its headings."""
    tokens = line["input_tokens"], line["output_tokens"]
    return {
        "variant": line["variant"],
        "scorer": line["scorer"],
        "mean": number(line["mean"], pass_or_fail),
        "95% interval": interval(line["ci_low"], line["ci_high"], pass_or_fail),
        **{name: f"{line[name]:,}" for name in ("total", "scored", "failed", "unscored")},
        "p50": duration(line["latency_p50_ms"]),
        "p95": duration(line["latency_p95_ms"]),
        "tokens": NONE if tokens == (None, None) else f"{sum(filter(None, tokens)):,}",
        "cost": NONE if line["cost"] is None else dollars(line["cost"]),
    }
