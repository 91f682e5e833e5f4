"""Why a model stopped. Only a reason that is known to mean "finished" makes its text an answer."""

from typing import Any

from aiquery.errors import excerpt

CUT_OFF = "The answer was cut off at the token limit. Raise max_tokens in modelParameters."

_FINISHED = frozenset(
    {"stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete", "completed", "finished", "normal",
     "tool_calls", "tool_call", "tool_use", "function_call"}
)  # fmt: skip
_AT_THE_LIMIT = frozenset(
    {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
)


def is_given(reason: Any) -> bool:
    """Agents give no reason, and some servers write null as text."""
    return reason not in (None, "", "null")


def problem(reason: Any) -> str | None:
    if not is_given(reason) or (word := str(reason).lower()) in _FINISHED:
        return None
    return CUT_OFF if word in _AT_THE_LIMIT else f"The endpoint stopped the answer ({excerpt(reason)})."


def decisive(reasons: list[Any]) -> Any:
    """The reason of a whole stream. A gateway may add a `stop` of its own after the model's `length`."""
    given = list(filter(is_given, reasons))
    return next(filter(problem, given), given[-1] if given else None)
