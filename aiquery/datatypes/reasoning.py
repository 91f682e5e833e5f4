"""Separates an answer from the reasoning that some models write before it."""

import re

import orjson

_TAGS = {
    **{
        f"<{name}>": f"</{name}>"
        for name in ("think", "thinking", "thought", "reasoning", "seed:think", "mm:think")
    },
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_CLOSINGS = {opening: re.compile(f"(?ai){re.escape(closing)}") for opening, closing in _TAGS.items()}
_OPENING = re.compile(rf"\s*((?ai:{'|'.join(map(re.escape, _TAGS))}))")
# Some chat templates open the block in the prompt, so only its end arrives. A sentence that merely
# mentions the tag has a space, a bracket or a quote before it.
_TEMPLATE_CLOSING = "</(?:think|thought|seed:think|mm:think)>"
_LONE_CLOSING = re.compile(
    rf"""(?<![ \t`'"\u2018\u201c(\[*]){_TEMPLATE_CLOSING}"""
    rf"""|(?:(?<=\S['"`*])|(?<=[.!?] )){_TEMPLATE_CLOSING}(?=[\w\n])"""
)
_GAP = re.compile(r"\s*\n|\s*")  # the answer's first line keeps its indentation


def may_hold_reasoning(text: str) -> bool:
    """A quick test, which nearly every answer fails."""
    return "think>" in text or "thought>" in text or _OPENING.match(text) is not None


def without_reasoning(text: str, prompt: str = "", original: str = "") -> str:
    """The answer after any leading reasoning. It is empty if the reasoning never ends.

    What is quoted from `prompt` is no reasoning. `original` is a text that the answer is an edited copy of.

    >>> without_reasoning("<think>Hide the address.</think>Mail [MASKED]")
    'Mail [MASKED]'
    >>> without_reasoning("<think>I am</think> here", original="<think>I is</think> here")
    '<think>I am</think> here'
    """
    if not may_hold_reasoning(text):
        return text
    if original and (copy := _copy_of(original, text)) is not None:
        return copy
    start = 0
    if not _OPENING.match(text) and (end := _lone_closing(text)) and not _lone_closing(prompt):
        start = _after_gap(text, end)
    while opening := _OPENING.match(text, start):
        closing = _CLOSINGS[opening[1].lower()].search(text, opening.end())
        inside = text[opening.end() : closing.start() if closing else None]
        if inside.strip() and opening[1] + inside + (closing[0] if closing else "") in prompt:
            break
        if closing is None:
            return ""
        start = _after_gap(text, closing.end())
        if _opening_tag(original) not in (None, opening[1].lower()):
            return text[start:]  # a block of another kind may follow, which is the original's
    return text[start:]


def _copy_of(original: str, text: str) -> str | None:
    """A copy has as many closing tags as its original, so any before those belong to the reasoning.

    None where the original's tags cannot be mistaken for the model's.
    """
    tag = _opening_tag(text) or "<think>"
    own = len(_CLOSINGS[tag].findall(original))
    if not own and _opening_tag(original) != tag:
        return None
    ends = [closing.end() for closing in _CLOSINGS[tag].finditer(text)]
    copy = text[_after_gap(text, ends[-own - 1]) :] if len(ends) > own else text
    return copy if _opening_tag(copy) == _opening_tag(original) else None


def _opening_tag(text: str) -> str | None:
    opening = _OPENING.match(text)
    return opening[1].lower() if opening else None


def _lone_closing(text: str) -> int | None:
    """The end of a closing tag that nothing opened, unless it is within code or JSON."""
    closing = _LONE_CLOSING.search(text)
    if closing is None:
        return None
    before = text[: closing.start()]
    if closing[0].replace("/", "") in before or before.count("```") % 2:
        return None
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return closing.end()
    return None


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position
