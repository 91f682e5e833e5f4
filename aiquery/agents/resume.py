"""The argument `resume`, whose forms docs/agents.md has, and the note in a paused row's `raw` that it reads."""

import dataclasses
import time
from dataclasses import dataclass, field
from typing import Any

from aiquery.agents import approvals
from aiquery.agents.remote_tools import calls_for_us
from aiquery.endpoints.target import Target
from aiquery.errors import RowError, SetupError
from aiquery.jsontext import Json, decode, json_object
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.runtime.job import Job

_DECISIONS = {"approve": True, "reject": False}
_NOTE = "aiquery_pause"
_NOT_PAUSED = "The `raw` in resume is not that of a paused row."


@dataclass(frozen=True)
class Resume:
    value: Any
    given_at: float = field(default_factory=time.time)
    """Before the row waited for its turn in a session."""


@dataclass(frozen=True)
class Pause:
    """What `raw` says of a remote endpoint's pause. Two rows may pause on equal calls, so it has an id."""

    id: str
    approvals: list[bool | None]
    """What `approve` said of each of the agent's requests."""
    functions: list[bool | None]
    """And of each call to a function that runs here."""

    def added_to(self, reply: Reply) -> Reply:
        return dataclasses.replace(reply, raw=reply.raw | {_NOTE: dataclasses.asdict(self)})


@dataclass(frozen=True)
class Decision:
    """A `resume` that has been read."""

    paused: Reply
    approves: bool | None
    """None where `answer` goes to a durable agent as it is."""
    answer: Json | None = None
    pause: Pause | None = None

    @property
    def for_approvals(self) -> list[bool]:
        """What the approve function rejected stays rejected."""
        if self.answer is not None:
            listed = self.answer.get("decisions")
            given = listed if isinstance(listed, list) else []
            return [isinstance(one, dict) and one.get("type") != "reject" for one in given]
        earlier = self.pause.approvals if self.pause else [None] * len(self.paused.approvals)
        return [bool(self.approves) and decision is not False for decision in earlier]

    def continuing(self, target: Target, request: Request, finished: list[ToolCall]) -> Request:
        if self.answer is not None:
            return dataclasses.replace(request, resume=self.answer)
        assert target.protocol.follow_up, "only these protocols take the option"
        return target.protocol.follow_up(request, self.paused, self.for_approvals, finished)


def read_decision(job: Job, target: Target, request: Request, resume: Any) -> Decision:
    if job.settings.placement == "executors":
        raise SetupError(
            'With placement="executors" an approval could be used twice, since executors share no journal. '
            'Continue paused rows with placement="driver" on classic Spark, or on DuckDB.'
        )
    protocol = target.protocol
    assert protocol.read, "only these protocols take the option"
    is_word = isinstance(resume, str) and resume in _DECISIONS
    given = {"decision": resume} if is_word else json_object("resume", resume, RowError)
    if protocol.keeps_history and request.session_id is None:
        raise RowError("resume needs the paused row's session: pass its session_id as sessionId.")
    if protocol.keeps_history and "decision" not in given:
        return Decision(Reply(None), None, given)
    if given.get("decision") not in tuple(_DECISIONS):
        raise RowError("resume needs a `decision`, which is 'approve' or 'reject'.")
    approves = _DECISIONS[given["decision"]]
    if "raw" not in given:
        if protocol.keeps_history:
            return Decision(Reply(None, approvals=[ToolCall(None, "", "")]), approves)
        raise RowError(
            "This agent keeps no state, so resume needs the paused row's `raw` beside the `decision`."
        )
    paused = protocol.read(decode(given["raw"]) if isinstance(given["raw"], str) else given["raw"])
    pause = _pause_in(paused, request)
    if not (pause or paused.approvals):
        raise RowError(_NOT_PAUSED)
    return Decision(paused, approves, pause=pause)


def _pause_in(paused: Reply, request: Request) -> Pause | None:
    if not isinstance(paused.raw, dict) or _NOTE not in paused.raw:
        return None
    try:
        pause = Pause(**paused.raw[_NOTE])
        counts = len(pause.approvals), len(pause.functions)
    except TypeError:
        raise RowError(_NOT_PAUSED) from None
    if counts != (len(paused.approvals), len(calls_for_us(request, paused))):
        raise RowError("The `raw` in resume does not fit this call. Pass the paused row's `tools` again.")
    return pause


async def identify_pause(job: Job, target: Target, request: Request, decision: Decision, at: float) -> Any:
    """What is the same whenever this pause is decided, and differs for any other."""
    session = request.session_id if target.protocol.keeps_history else None
    if decision.pause:
        return [decision.pause.id, session]
    # Without an id, as in a row that 0.2.0 paused, there is only the row's content to go by.
    content = [target.identity, request.session_id, job.row.get("rowKey")]
    if decision.paused.raw is not None:
        return [*content, request.messages, decision.paused.raw]
    # A replay of this row must not go on to a pause that its first try led to.
    pause = approvals.session_pause(job, session_of(target, request.session_id), at)
    await job.steps.note("pause", pause or approvals.digest(content))
    return [job.steps.recall("pause"), session]


def session_of(target: Target, session_id: str | None) -> list[str | None]:
    return [target.identity, session_id]
