"""Each rule's SQL before and after: in its docstring, where it works alone, and in `golden/`, among the others.

After a wanted change, run these tests with AIQUERY_UPDATE_GOLDEN=1, and read the difference.
"""

import os
import re
from pathlib import Path

import pytest

from aiquery.planner import rewrite
from aiquery.planner.planning import Planner
from aiquery.planner.syntax import Source

GOLDEN = Path(__file__).parent / "golden"
EXAMPLE = re.compile(r"Before, on (?P<engine>\w+):\n(?P<before>.*)After:\n(?P<after>.*)", re.DOTALL)
RULES = {rule.__name__: (walk, rule) for walk, rule in rewrite.RULES}
each_rule = pytest.mark.parametrize(
    ("name", "engine"),
    [(name, EXAMPLE.search(rule.__doc__)["engine"].lower()) for name, (_, rule) in RULES.items()],
    indirect=["engine"],
)


@pytest.fixture
def ai(engine):
    engine.questions(10)
    engine.table("u", {"said": ["echo: q1"]})
    return engine.register()


def words(sql):
    return re.findall(r"\w+|\S", sql)


def as_it_stands(query, select):
    select.rewritten = select.sql(query.edits)


@each_rule
def test_a_rule_does_what_its_docstring_shows(ai, name):
    walk, rule = RULES[name]
    example = EXAMPLE.search(rule.__doc__)
    planner = Planner(ai.runtime, ai.engine)
    planner.expect(example["before"])
    # Some rules only change a SELECT's clauses, and one needs a SELECT that has been written anew.
    writing = (rewrite.RULES[-1][0], as_it_stands)
    rules = {
        "write_out_aliases": [(walk, rule), writing],
        "store_before_a_product": [writing, (walk, rule)],
    }.get(name, [(walk, rule), (writing[0], lambda query, select: None)])
    query = planner.query(Source(example["before"], ai.engine.dialect))
    assert words(rewrite.rewritten(query, rules).sql()) == words(example["after"])


@each_rule
def test_the_whole_plan_is_the_golden_one(ai, name, server):
    before = EXAMPLE.search(RULES[name][1].__doc__)["before"].strip()
    text = f"-- Before, on {ai.engine.name}:\n{before}\n\n-- After:\n{ai.explain(before)}\n"
    if os.environ.get("AIQUERY_UPDATE_GOLDEN"):
        (GOLDEN / f"{name}.sql").write_text(text)
    assert text == (GOLDEN / f"{name}.sql").read_text()
    assert server.count == 0


def test_a_bug_in_a_rule_fails_a_test_but_not_a_users_query(duck, monkeypatch):
    def broken(query):
        raise KeyError("unforeseen")

    ai = duck.register()
    monkeypatch.setattr(rewrite, "rewritten", broken)
    with pytest.raises(KeyError, match="unforeseen"):
        ai.sql("SELECT ai_query('model', 'hi')")
    monkeypatch.delenv("AIQUERY_RAISE_PLANNER_BUGS")
    assert duck.value(ai.sql("SELECT ai_query('model', 'hi')")) == "echo: hi"
    assert "KeyError" in ai.explain("SELECT ai_query('model', 'hi')").notes[0]
