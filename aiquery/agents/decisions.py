"""A decision goes to a remote agent once, and no other replaces one that may have taken effect."""

import itertools

from aiquery.agents.approvals import UsedUp
from aiquery.agents.loop import tool_step
from aiquery.agents.resume import Decision
from aiquery.agents.tool import already_ran, has_begun
from aiquery.endpoints.target import Target
from aiquery.errors import OutcomeUnknown, Refused, RowError, TransientError, sentence
from aiquery.jsontext import Json
from aiquery.protocols.messages import Reply, Request
from aiquery.runtime.job import Job

WAITING_FUNCTIONS = "waiting"
"""The step of a pause's own functions. They run once, whichever decision lets them."""

# MLflow's servers answer 400 for an agent that raised, and the Supervisor API 424 for a run that failed.
_REFUSALS_AFTER_A_RUN = (400, 424)
_NOT_SENT_AGAIN = "The approved tool may have run, so the approval is not sent again."


async def send_once(job: Job, step: str, target: Target, request: Request) -> Reply:
    """`job.ask` for a request with an approval. Whatever comes back is final: the agent may have acted."""
    if not (job.steps.recall(step) or job.retries_unknown()):
        if failure := job.steps.recall(f"{step}/failed"):
            raise UsedUp(failure)
        if job.steps.is_in_doubt(step) and not job.steps.server_id(step):  # with an id, it is followed
            raise OutcomeUnknown(f"The approval was sent before, and no answer came. {_NOT_SENT_AGAIN}")
    try:
        reply = await job.ask(step, target, request)
    except TransientError:
        raise
    except RowError as error:
        was_turned_away = isinstance(error, Refused) and error.status not in _REFUSALS_AFTER_A_RUN
        # An idempotent endpoint has no such step.
        if was_turned_away or not job.steps.recall(f"{step}/sent/0"):
            raise
        await job.steps.note(f"{step}/failed", f"{sentence(error)} {_NOT_SENT_AGAIN}")
        raise RowError(job.steps.recall(f"{step}/failed")) from None
    await job.keep(step, reply)
    return reply


async def step_of(job: Job, target: Target, decision: Decision) -> str:
    """Among a pause's steps, the one below which this decision is carried out."""
    functions = decision.pause.functions if decision.pause else []
    open_functions = [number for number, may_run in enumerate(functions) if may_run is None]
    if not decision.approves and any(has_begun(job, tool_step(WAITING_FUNCTIONS, n)) for n in open_functions):
        raise already_ran("A tool of this pause")
    # The forms of `resume` that say the same are one decision.
    given: Json = {
        "approvals": decision.for_approvals,
        "functions": decision.approves if open_functions else None,
        "answer": None if decision.for_approvals else decision.answer,
    }
    count = next(n for n in itertools.count() if job.steps.recall(f"decision {n}") is None)
    latest = f"decision {count - 1}"
    if count and job.steps.recall(latest) == given:
        return latest
    if count and _stands(job, target, latest, len(decision.for_approvals)):
        raise UsedUp(
            "This pause was already decided otherwise, and the agent may have acted on that. "
            "Give the same `resume` as before to get its result."
        )
    await job.steps.note(f"decision {count}", given)
    return f"decision {count}"


def _stands(job: Job, target: Target, earlier: str, new_approvals: int) -> bool:
    sent, approvals = f"{earlier}/0", job.steps.recall(earlier)["approvals"]
    if not (any(approvals) or target.protocol.keeps_history):
        return False  # a server without state has kept nothing of a rejection
    # A durable agent fails on an answer of the wrong form, and waits on.
    if job.steps.recall(f"{sent}/failed"):
        return bool(approvals) and len(approvals) == new_approvals
    return bool(job.steps.recall(sent) or target.settings.idempotent or job.steps.is_in_doubt(sent))
