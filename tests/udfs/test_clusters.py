"""Real executors in JVMs of their own, and Spark Connect."""

import pytest

from tests.child import Child, ChildFailed, kill_python_workers

pytestmark = pytest.mark.slow

REGISTER = "ai = aiquery.register(con, endpoints=endpoints, **settings)"
FETCH = "result = fetch(con.sql(query))"
ENCRYPTED = {
    "spark.authenticate": "true",
    "spark.authenticate.secret": "only-for-this-test",
    "spark.network.crypto.enabled": "true",
}


def ask(count, partitions, calls="ai_query('bot', 'q' || id)"):
    return f"SELECT id, {calls} FROM range(0, {count}, 1, {partitions})"


class TestCluster:
    @pytest.fixture(scope="class")
    @classmethod
    def cluster(cls, tmp_path_factory):
        with Child(tmp_path_factory.mktemp("cluster")) as child:
            child.run("con = start_spark('local-cluster[2,1,1024]', conf=conf)", conf=ENCRYPTED)
            yield child

    @pytest.mark.parametrize("partitions", [1, 16])
    def test_the_limit_is_reached_and_never_passed(self, cluster, server, partitions):
        server.delay = 0.4
        cluster.run(REGISTER, endpoints=server.endpoints, settings={"max_concurrency": 40})
        assert cluster.run(FETCH, query=ask(640, partitions)) == [[i, f"echo: q{i}"] for i in range(640)]
        assert 36 <= server.peak <= 40

    def test_the_relay_is_encrypted_like_spark(self, cluster, server):
        cluster.run(REGISTER, endpoints=server.endpoints, settings={})
        assert cluster.run("result = ai.engine.functions._placement.address.uri").startswith(
            "grpc+tls://127.0.0.1:"
        )

    def test_a_killed_worker_repeats_no_call(self, cluster, server):
        server.delay = 0.05
        server.answer = lambda call: f"{call.text} #{call.repeat}"
        cluster.run(REGISTER, endpoints=server.endpoints, settings={"max_concurrency": 20})
        cluster.start(FETCH, query=ask(1200, 2, "ai_query('bot', 'q' || id % 50)"))
        server.wait_for(300)
        assert kill_python_workers(cluster.process.pid)
        assert len({answer for _, answer in cluster.finish()}) == server.count == 1200

    def test_executors_share_the_limit(self, cluster, server):
        server.delay = 0.1
        cluster.run(
            REGISTER, endpoints=server.endpoints, settings={"placement": "executors", "max_concurrency": 20}
        )
        rows = cluster.run(FETCH, query=ask(300, 4, "ai_query('bot', 'a' || id), ai_query('bot', 'b' || id)"))
        assert rows == [[i, f"echo: a{i}", f"echo: b{i}"] for i in range(300)]
        assert server.count == 600
        assert 10 <= server.peak <= 20


class TestConnect:
    SETTINGS = {"placement": "executors", "task_slots": 2, "max_concurrency": 10}  # noqa: RUF012

    @pytest.fixture(scope="class")
    @classmethod
    def session(cls, tmp_path_factory):
        with Child(tmp_path_factory.mktemp("connect")) as child:
            child.run("con = start_spark(remote='local[2]'); from aiquery import columns")
            yield child

    @pytest.fixture
    def connect(self, session, server):
        session.run(REGISTER, endpoints=server.endpoints, settings=self.SETTINGS)
        return session

    def test_the_limit_holds(self, connect, server):
        server.delay = 0.05
        rows = connect.run(FETCH, query=ask(200, 4, "ai_query('bot', 'a' || id), ai_query('bot', 'b' || id)"))
        assert rows == [[i, f"echo: a{i}", f"echo: b{i}"] for i in range(200)]
        assert server.count == 400
        assert 5 <= server.peak <= 10

    def test_equal_rows_get_their_own_calls_from_an_agent_only(self, connect, server):
        connect.run(FETCH, query=ask(30, 1, "ai_query('bot', 'a'), ai_query('model', 'b')"))
        assert (server.texts.count("a"), server.texts.count("b")) == (30, 1)

    def test_named_arguments_and_the_functions_of_fixed_type(self, connect):
        query = (
            "SELECT ai_query(REQUEST => 'a', endpoint => 'model', modelParameters => map('top_p', 0.5)), "
            "ai_invoke('bot', 'b').status, ai_conversation('bot', array('c', 'd'))"
        )
        assert connect.run(FETCH, query=query) == [["echo: a", "completed", ["echo: c", "echo: d"]]]

    def test_a_column_function_gives_typed_results(self, connect, server):
        server.answer = lambda call: "7"
        frame = "con.range(2).select(columns.ai_query('model', 'id', 'INT', False).alias('r')).select('r.*')"
        assert connect.run(f"result = fetch({frame})") == [[7, None], [7, None]]

    def test_calls_are_traced(self, connect, server):
        connect.run(
            REGISTER, endpoints=server.endpoints, settings=self.SETTINGS | {"trace_destination": "a.b.c"}
        )
        connect.run(FETCH, query=ask(20, 2))
        assert connect.run(FETCH, query="SELECT status, count(*) FROM ai_calls GROUP BY 1") == [
            ["completed", 20]
        ]

    def test_what_cannot_hold_is_refused_with_the_way_round(self, connect, server):
        with pytest.raises(ChildFailed, match=r"Use the Column function aiquery\.columns\.ai_query"):
            connect.run(FETCH, query="SELECT ai_query('model', 'a', 'INT')")
        with pytest.raises(ChildFailed, match=r"A named run cannot hold.*Write the results to a table"):
            connect.run("with ai.run('x'): pass")
        for settings, message in [
            (self.SETTINGS | {"max_calls": 5}, "A budget cannot hold"),
            (self.SETTINGS | {"task_slots": 11}, "cannot share max_concurrency=10"),
            ({"placement": "executors"}, "Set task_slots"),
            ({}, 'Use placement="executors"'),
        ]:
            with pytest.raises(ChildFailed, match=message):
                connect.run(REGISTER, settings=settings)
        assert server.count == 0
