"""What an error that stops a statement tells the user to do."""

import re

from aiquery.errors import AiQueryError, SetupError
from aiquery.runtime.runs import Run
from aiquery.settings import Settings

# Where one of our messages goes on from its cause to its cure.
_CURE = re.compile(
    r"(?<=\.) (?=(?:Raise|Register|Run the query|Shorten|Name|Reply|Free|Set|Check|If it|If running) )"
)


def advised(error: AiQueryError, run: Run, settings: Settings, cure: str = "") -> AiQueryError:
    """The error, with the run to resume ahead of any other advice, which alone would pay for every answer again."""
    cause, *cures = _CURE.split(str(error), maxsplit=1)
    parts = [cause, *cures, cure]
    if settings.placement != "executors" and (run.has_answers or not isinstance(error, SetupError)):
        parts.insert(
            1,
            f"The answers so far are kept: to resume, use ai.run({run.name!r}) or `aiquery sql --run`"
            + (", also for the following." if cures or cure else "."),
        )
    return type(error)(" ".join(filter(None, parts)))
