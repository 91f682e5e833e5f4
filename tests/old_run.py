"""The run in tests/stored/release-0.2.0. To write it again, with that release unpacked in OLD:

    cd OLD && PYTHONPATH=OLD python CHECKOUT/tests/old_run.py CHECKOUT/tests/stored/release-0.2.0

An endpoint's URL is part of each key. So the URL is fixed, and the test's server gets the requests as its proxy.
"""

import json
import os
import sys

from tests.stand_ins.counting import CountingServer, status
from tests.stand_ins.scripted import script, scripted

URL = "http://stored.invalid"
ENDPOINTS = {
    "model": {"url": URL, "protocol": "chat", "model": "small"},
    "bot": {"url": URL, "protocol": "responses"},
}
LOOP = script([("look_up", {"order": 7})])
QUERIES = {
    "equal": "SELECT ai_query('bot', q) FROM (VALUES ('same'), ('same'), ('same'), ('other')) t(q)",
    "keyed": "SELECT ai_query('bot', 'keyed', rowKey => k) FROM (VALUES (1), (2)) t(k)",
    "model": "SELECT ai_query('model', q) FROM (VALUES ('a'), ('a'), ('b')) t(q)",
    "session": "SELECT ai_query('bot', q, sessionId => 's') FROM (VALUES ('refund'), ('yes'), ('yes')) t(q)",
    "loop": f"SELECT ai_query('supervisor/model', '{LOOP}', tools => '[\"look_up\"]')",
    "paused": "SELECT ai_invoke('bot', 'pause').status",
    "failed": "SELECT ai_query('bot', 'refused', failOnError => false).result",
    "unknown": "SELECT ai_query('bot', 'gateway', failOnError => false).result",
}
looked_up = []


def look_up(order: int) -> str:
    """An order's state."""
    looked_up.append(order)
    return f"order {order} is late"


def proxy_variables(server):
    return {"http_proxy": server.url, "no_proxy": ""}


def _answer(call):
    if call.body.get("tools"):
        return scripted(call)
    if call.text == "pause":
        return {"output": [{"type": "mcp_approval_request", "id": "0", "name": "refund", "arguments": "{}"}]}
    code = {"refused": 400, "gateway": 504}.get(call.text)
    return status(code) if code else f"{call.text} {call.repeat}"


if __name__ == "__main__":
    import duckdb

    import aiquery

    con = duckdb.connect(config={"autoinstall_known_extensions": False})
    with CountingServer() as server:
        server.answer = _answer
        os.environ.update(proxy_variables(server))
        with (
            aiquery.register(con, endpoints=ENDPOINTS, tools=[look_up], state_dir=sys.argv[1]) as ai,
            ai.run("old"),
        ):
            for name, query in QUERIES.items():
                print(name, json.dumps(con.sql(query).fetchall()))
        print(server.count, "requests from", aiquery.__file__)
