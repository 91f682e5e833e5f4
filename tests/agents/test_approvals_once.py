"""`resume =>` uses an approval once, however often and wherever it is run."""

import contextlib
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pytest

import aiquery
from aiquery.runtime.journal import Journal
from tests.child import CONNECT, Child
from tests.stand_ins.counting import responses_reply, status
from tests.stand_ins.durable import DurableServer, answered, cautious, paused
from tests.stand_ins.scripted import invoke, resuming, script, scripted
from tests.waiting import hold, until

ASKED = {"type": "mcp_approval_request", "id": "call_0", "name": "refund", "arguments": "{}"}
PAY = script([("pay", {"to": "a"})])
OFFLINE = {"autoinstall_known_extensions": False}
IN_A_CHILD = f"""
{CONNECT["duckdb"]}
ai = aiquery.register(con, **settings)
result = fetch(con.sql(query))
"""


class Agent:
    """A loop that pauses on a refund, and counts the refunds."""

    question, options = "refund", ""

    def first(self, engine, rows=1):
        query = f"SELECT ai_invoke('{self.name}', q{self.options}) FROM t"
        engine.table("t", {"q": [self.question] * rows})
        results = engine.column(query)
        assert {result["status"] for result in results} == {"interrupted"}
        return results

    def again(self, engine, result, decision="approve", function="ai_query"):
        session = f", sessionId => '{result['session_id']}'" if result["session_id"] else ""
        options = f"{self.options}{session}, {resuming(engine, result, decision)}"
        return f"SELECT {function}('{self.name}', '{self.question}'{options})"


class OwnLoop(Agent):
    name, question, options = (
        "supervisor/model",
        script([("refund", {"order": 7})]),
        ", tools => '[\"shop\"]'",
    )

    def __init__(self, server, shop):
        self.refunds, self.answer = lambda: len(shop.refunded), "refunded 7"
        self.settings = {"endpoints": server.endpoints, "mcp_servers": {"shop": {"url": shop.url}}}


class Served(OwnLoop):
    name = "api"

    def __init__(self, server, shop, serve):
        super().__init__(server, shop)
        url = str(serve(mcp_servers=self.settings["mcp_servers"]).base_url)
        self.settings["endpoints"] = {"api": {"url": url, "protocol": "supervisor", "model": "model"}}


class Stateless(Agent):
    name, answer = "bot", "refunded"

    def __init__(self, server):
        self.server, self.settings = server, {"endpoints": server.endpoints}
        self.after_refund = lambda call: "refunded"
        server.answer = self.respond

    def respond(self, call):
        last = call.body["input"][-1]
        if "approve" not in last:
            return {"output": [ASKED]}
        return self.after_refund(call) if last["approve"] else "not refunded"

    def refunds(self):
        return sum(call.body["input"][-1].get("approve", False) for call in self.server.received)


class Durable(Agent):
    name, answer = "durable", "refund done"

    def __init__(self, durable):
        self.server, self.settings = durable, {"endpoints": {"durable": durable.endpoint}}

    def refunds(self):
        return sum(bool(run.decisions) and run.decisions[0]["type"] == "approve" for run in self.server.runs)


@pytest.fixture
def own_loop(server, shop):
    return OwnLoop(server, shop)


@pytest.fixture
def served(server, shop, serve):
    return Served(server, shop, serve)


@pytest.fixture
def stateless(server):
    return Stateless(server)


@pytest.fixture
def durable():
    with DurableServer(cautious) as running:
        yield Durable(running)


@pytest.fixture(params=["own_loop", "served", "stateless", "durable"])
def agent(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
def test_the_manuals_query_refunds_once_for_each_paused_row(engine, server, agent):
    ai = engine.register(**agent.settings)
    rows = agent.first(engine, rows=2) * 2  # two equal rows, and each of them twice
    columns = {"raw": [row["raw"] for row in rows], "s": [row["session_id"] or "s" for row in rows]}
    engine.table("asked", columns)
    resume = engine.struct(decision="'approve'", raw="raw")
    options = f"{agent.options}, sessionId => s, resume => {resume}"
    query = f"SELECT ai_query('{agent.name}', '{agent.question}'{options}) FROM asked"
    result = engine.connection.sql(query)
    result.show()
    calls = server.count
    assert engine.column(result) == engine.column(query) == [agent.answer] * 4
    with ai.run("another"):
        assert engine.column(query) == [agent.answer] * 4
    assert (agent.refunds(), server.count) == (2, calls)


@pytest.mark.slow
def test_rows_threads_and_processes_at_once(duck, server, agent, tmp_path):
    duck.register(**agent.settings)
    query = agent.again(duck, *agent.first(duck)) + " FROM range(2)"
    settings = agent.settings | {"state_dir": tmp_path / "state"}
    server.delay = getattr(agent, "server", server).delay = 0.5

    def in_a_thread(is_shared):
        con = duck.connection.cursor() if is_shared else duckdb.connect(config=OFFLINE)
        with con, aiquery.register(con, **{} if is_shared else settings):
            return [list(row) for row in con.sql(query).fetchall()]

    with Child(tmp_path) as child, ThreadPoolExecutor() as pool:
        child.run("import duckdb")
        child.start(IN_A_CHILD, settings=settings, query=query)
        results = [*pool.map(in_a_thread, [True, True, False]), child.finish()]
    assert (results, agent.refunds()) == ([[[agent.answer]] * 2] * 4, 1)


@pytest.mark.slow
def test_a_rejection_cannot_undo_an_approval(duck, agent):
    duck.register(**agent.settings)
    [row] = agent.first(duck)
    assert duck.value(agent.again(duck, row)) == agent.answer
    assert "Give the same" in duck.value(agent.again(duck, row, "reject", "ai_invoke"))["errorMessage"]
    assert (duck.value(agent.again(duck, row, function="ai_invoke"))["result"], agent.refunds()) == (
        agent.answer,
        1,
    )


def test_a_row_that_an_earlier_release_paused_is_continued_once(duck, agent):
    duck.register(**agent.settings)
    [row] = agent.first(duck)
    raw = json.loads(row["raw"])
    raw.pop("aiquery_pause", None)
    if isinstance(agent, OwnLoop):
        raw["output"][0]["id"] = "call_0"
    query = agent.again(duck, row | {"raw": json.dumps(raw)})
    assert ([duck.value(query), duck.value(query)], agent.refunds()) == ([agent.answer] * 2, 1)


def killed_when(condition, agent, query, folder):
    with Child(folder) as child:
        child.start(IN_A_CHILD, settings=agent.settings | {"state_dir": folder / "state"}, query=query)
        until(condition)


@pytest.mark.slow
def test_a_crash_after_the_tool_keeps_its_result(duck, server, own_loop, tmp_path):
    duck.register(**own_loop.settings)
    query = own_loop.again(duck, *own_loop.first(duck))
    released = hold(server)
    killed_when(lambda: server.count == 2, own_loop, query, tmp_path)
    released.set()
    assert (duck.value(query), own_loop.refunds()) == ("refunded 7", 1)


@pytest.mark.slow
def test_a_crash_inside_the_tool_does_not_run_it_again(duck, own_loop, shop, tmp_path):
    own_loop.question = script([("slow_refund", {"order": 7})])
    duck.register(**own_loop.settings)
    query = own_loop.again(duck, *own_loop.first(duck))
    killed_when(own_loop.refunds, own_loop, query, tmp_path)
    assert ("the result is lost" in duck.value(query), own_loop.refunds()) == (True, 1)


@pytest.mark.slow
def test_a_crash_does_not_post_an_approval_again(duck, server, stateless, tmp_path):
    duck.register(**stateless.settings)
    [row] = stateless.first(duck)
    server.delay = lambda call: 60 * (call.number == 1)
    killed_when(stateless.refunds, stateless, stateless.again(duck, row), tmp_path)
    assert "may have run" in str(duck.error(stateless.again(duck, row)))
    assert "may have acted" in str(duck.error(stateless.again(duck, row, "reject")))
    assert server.count == 2


@pytest.mark.slow
def test_a_durable_agent_is_followed_after_a_crash(duck, durable, tmp_path):
    duck.register(**durable.settings)
    query = durable.again(duck, *durable.first(duck))
    durable.server.held = True
    killed_when(durable.refunds, durable, query, tmp_path)
    durable.server.held = False
    assert (duck.value(query), durable.refunds()) == ("refund done", 1)


@pytest.mark.parametrize("how", ["resume", "approve"])
@pytest.mark.parametrize(
    "reply",
    [
        lambda call: status(504),
        lambda call: call.drop(),
        lambda call: status(400, "the agent raised"),
        lambda call: {"status": "failed", "error": {"message": "it broke"}},
        lambda call: responses_reply(""),
    ],
    ids=["504", "cut", "400", "failed", "empty"],
)
def test_an_approval_that_ends_badly_is_not_posted_again(duck, stateless, reply, how):
    stateless.after_refund = reply
    ai = duck.register(**stateless.settings, approve=["refund"] if how == "approve" else [])
    query = (
        "SELECT ai_query('bot', 'refund')"
        if how == "approve"
        else stateless.again(duck, *stateless.first(duck))
    )
    for _ in range(2):
        with ai.run("r"):
            assert isinstance(duck.error(query), aiquery.RowError)
    assert stateless.refunds() == 1


@pytest.mark.parametrize(("decision", "answer"), [("approve", "refunded"), ("reject", "not refunded")])
def test_an_approval_that_was_not_taken_is_not_used_up(duck, stateless, decision, answer):
    duck.register(**stateless.settings, max_attempts=1)
    [row] = stateless.first(duck)
    stateless.after_refund = lambda call: status(429)
    assert "429" in str(duck.error(stateless.again(duck, row)))
    stateless.after_refund = lambda call: "refunded"
    assert duck.value(stateless.again(duck, row, decision)) == answer


def test_a_failed_turn_is_asked_again_and_the_tool_is_not(duck, server, pay, ran):
    duck.register(tools=[pay], require_approval=["pay"])
    resume = resuming(duck, invoke(duck, PAY, ["pay"]))
    server.answer = lambda call: status(400) if call.number == 1 else scripted(call)
    assert [invoke(duck, PAY, ["pay"], options=resume)["result"] for _ in range(3)] == [
        None,
        "paid a",
        "paid a",
    ]
    assert (ran, server.count) == (["a"], 3)


def test_other_options_get_a_new_answer_from_the_stored_output(duck, server, pay, ran):
    duck.register(tools=[pay], require_approval=["pay"])
    resume = resuming(duck, invoke(duck, PAY, ["pay"]))
    assert "no tool named pay" in invoke(duck, PAY, [], options=resume)["result"]
    for instructions in ("Be brief.", "Be kind."):
        assert (
            invoke(duck, PAY, ["pay"], options=f"{resume}, instructions => '{instructions}'")["result"]
            == "paid a"
        )
        assert server.received[-1].body["messages"][0]["content"] == instructions
    assert ran == ["a"]


def in_session(request="x", resume="NULL"):
    return f"SELECT ai_invoke('durable', '{request}', sessionId => 's', resume => {resume})"


def test_a_bare_approval_is_for_the_pause_that_the_session_is_at(duck, durable):
    duck.register(**durable.settings)
    for count, tool in enumerate(("refund", "refund", "delete"), 1):
        row = duck.value(in_session(tool))
        for query in (
            in_session(resume="'approve'"),
            in_session(resume="'approve'"),
            in_session(resume="{'decisions': [{'type': 'approve'}]}"),
            durable.again(duck, row, function="ai_invoke"),
        ):
            assert (duck.value(query)["result"], durable.refunds()) == (f"{tool} done", count)


def test_two_bare_approvals_at_once_do_not_grant_the_next_pause(duck, durable):
    durable.server.agent = lambda run: paused("refund") if len(run.history) < 2 else answered("both done")
    duck.register(**durable.settings)
    duck.value(in_session())
    approving = in_session(resume="'approve'")
    assert [row["status"] for row in duck.column(f"{approving} FROM range(2)")] == ["interrupted"] * 2
    assert durable.refunds() == 1
    assert (duck.value(approving)["result"], durable.refunds()) == ("both done", 2)


def test_a_durable_agent_takes_the_right_form_after_a_wrong_one(duck, durable):
    def waits_on(run):
        run.history = [earlier for earlier in run.history if earlier.status != "failed"]
        return cautious(run)

    durable.server.agent = waits_on
    duck.register(**durable.settings)
    row = duck.value(in_session("refund,delete"))
    assert duck.value(in_session(resume="'approve'"))["status"] == "failed"
    assert duck.value(durable.again(duck, row)) == "refund done, delete done"


def test_the_wrong_session_does_not_use_an_approval_up(duck, durable):
    duck.register(**durable.settings)
    [row] = durable.first(duck)
    assert "not paused" in str(duck.error(durable.again(duck, row | {"session_id": "another"})))
    assert duck.value(durable.again(duck, row)) == "refund done"


def test_what_approve_rejected_is_not_granted_by_a_resume(duck, durable):
    duck.register(**durable.settings, approve=lambda call: False if call.name == "delete" else None)
    row = duck.value(in_session("refund,delete"))
    assert duck.value(durable.again(duck, row)) == "refund done, delete skipped"


def test_an_old_approval_loses_its_result_and_stays_used(duck, stateless, tmp_path):
    duck.register(**stateless.settings)
    query = stateless.again(duck, *stateless.first(duck))
    duck.value(query)
    duck.ai.close()
    with contextlib.closing(Journal(tmp_path / "state")) as journal:
        assert [run.generated for run in journal.runs()] == [True, True]  # the two statements, and no more
    with contextlib.closing(sqlite3.connect(tmp_path / "state/journal.sqlite", isolation_level=None)) as file:
        for days, is_kept in ((29, True), (31, False)):
            file.execute("UPDATE runs SET updated = updated - ? * 86400", (days,))
            duck.register(**stateless.settings)
            assert duck.value(query) == "refunded" if is_kept else "no longer kept" in str(duck.error(query))
        approvals = "SELECT id FROM runs WHERE name LIKE 'aiquery:%'"
        assert file.execute(f"SELECT count(*) FROM entries WHERE run IN ({approvals})").fetchone() == (0,)
    assert stateless.refunds() == 1


@pytest.mark.slow
def test_a_row_that_waits_for_another_processs_approval_can_be_cancelled(duck, server, stateless, tmp_path):
    ai = duck.register(**stateless.settings)
    query = stateless.again(duck, *stateless.first(duck))
    server.delay = 60
    with Child(tmp_path) as child:
        child.start(IN_A_CHILD, settings=stateless.settings | {"state_dir": tmp_path / "state"}, query=query)
        until(stateless.refunds)
        threading.Timer(0.5, ai.cancel).start()
        assert isinstance(duck.error(query), aiquery.CancelledError)
    assert stateless.refunds() == 1


def test_spark_executors_cannot_use_an_approval_once_so_they_refuse_it(spark_engine, stateless):
    spark_engine.register(**stateless.settings, placement="executors")
    query = stateless.again(spark_engine, *stateless.first(spark_engine))
    assert ("could be used twice" in str(spark_engine.error(query)), stateless.refunds()) == (True, 0)
