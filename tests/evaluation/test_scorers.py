"""What each scorer makes of an answer: 1 is a pass, 0 a miss, and None a case that it cannot score."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from aiquery.evaluation import Exact, Numeric, Tools
from tests.stand_ins.counting import responses_reply


def score(ai, scorer, answer, expected):
    data = pa.table({"question": ["q"], "given": [answer], "answer": [expected], "other": ["x"]})
    return ai.evaluate(data, [{"response": "given"}], scorers={"s": scorer}).to_arrow()["s"][0].as_py()


CASES = [
    ("exact", "Paris", "Paris", 1),
    ("exact", "paris", "Paris", 0),
    ("exact", "4", 4, 1),
    ("exact", "4", 4.0, 1),
    ("exact", "4", 40.0, 0),
    ("exact", "1.5", Decimal("1.50"), 1),
    ("exact", "0.1", np.float32(0.1), 1),
    ("exact", "café", "café".encode(), 1),
    ("exact", "true", True, 1),
    ("exact", "NYC", ["New York", "NYC"], 1),
    ("exact", "None", None, None),
    ("exact", "4", float("nan"), None),
    ("exact", "4", [float("nan")], None),
    ("exact", "4", [float("nan"), 4.0], 1),
    ("normalized", "NaN", np.float32("nan"), None),
    ("contains", "banana", float("nan"), None),
    ("regex", "banana", float("nan"), None),
    ("similarity@embed", "4", float("nan"), None),
    ("result::DOUBLE = expected", "4", float("nan"), None),
    (Exact(expected="other"), "x", "y", 1),
    ("normalized", " **PARIS.**\n", "Paris", 1),
    ("normalised", "Don\u2019t  go", "dont go!", 1),
    ("normalized", "STRASSE", "Straße", 1),
    ("normalized", "cafe\u0301", "café", 1),
    ("normalized", "-5", "5", 0),
    ("normalized", "3.14", "3 14", 0),
    ("normalized", "-$5", "$5", 0),
    ("normalized", "-R$ 5", "R$ 5", 0),
    ("normalized", "-₹5", "₹-5", 1),
    ("normalized", "\u20135", "5", 0),
    ("normalized", "\u22125", "-5", 1),
    ("normalized", "-.5", ".5", 0),
    ("normalized", "3,000", "3000", 1),
    ("normalized", "$1,234,567.50.", "$1234567.50", 1),
    ("normalized", "3\u202f000", 3000, 1),
    ("normalized", "3,14", "314", 0),
    ("normalized", "0,125", "0125", 0),
    ("normalized", "1,2,300", "1,2300", 0),
    ("normalized", "10²", "102", 0),
    ("normalized", "1½", "1 1/2", 1),
    ("normalized", "C++", "C", 0),
    ("normalized", "?", "!", 0),
    ("contains", "It is PARIS.", "paris", 1),
    ("contains", "Lyon", "Paris", 0),
    ("contains", "anything", " ", None),
    ("contains:sorry", "So sorry", None, 1),
    ("regex", "order 1234", r"\d{4}$", 1),
    ("regex", "a", "(", None),
    ("regex:^a:b=c", "a:b=c", None, 1),
    ("numeric", "3 of them cost $1,200.50.", 1200.5, 1),
    ("numeric", "0.3", 0.1 + 0.2, 1),
    ("numeric", "0.1", np.float32(0.1), 1),
    ("numeric", "答案是-42。", -42, 1),
    ("numeric", "6 by 7 is...42", 42, 1),
    ("numeric", "_42_ of H2O in tank_3", 42, 1),
    ("numeric", "\u20135", -5, 1),
    ("numeric", "-$5", "-5", 1),
    ("numeric", "\u22125", 5, 0),
    ("numeric", "pages 3-5", 5, 1),
    ("numeric", "1e3", "1,000", 1),
    ("numeric", "about .5", 0.5, 1),
    ("numeric", "3,14", 14, 0),
    ("numeric", "1/2", 2, 0),
    ("numeric", "1 / 2", 2, 0),
    ("numeric", "It is -1/2.", -0.5, 1),
    ("numeric", "1/3", 1 / 3, 1),
    ("numeric", "0.5", "1/2", 1),
    ("numeric", "-1 1/2 cups", -1.5, 1),
    ("numeric", "1½", 1.5, 1),
    ("numeric", r"$\boxed{\frac{1}{2}}$", 0.5, 1),
    ("numeric", "1{,}000", 1000, 1),
    ("numeric", "1/0", 0, 0),
    ("numeric", "on 1/2/2024", 2024, 0),
    ("numeric", "2^3", 3, 0),
    ("numeric", "e^{3}", 3, 0),
    ("numeric", "10²", 10, 0),
    ("numeric", "√2", 2, 0),
    ("numeric", "10:30", 30, 0),
    ("numeric", "Step 2: 30", 30, 1),
    ("numeric", "2^3 = 8 km/h", 8, 1),
    ("numeric", "-¥5", 5, 0),
    ("numeric", "$3-$5", 5, 1),
    ("numeric", "<think>Is it 4?</think>I cannot tell.", 4, 0),
    ("contains", "<think>Paris, or not?</think>Lyon", "Paris", 0),
    ("exact", "<think>Lyon?</think>\n\nParis", "Paris", 1),
    ("numeric", "9007199254740993", 9007199254740992, 0),
    ("numeric", "no idea", 0, 0),
    ("numeric", "15", "1,5", None),
    ("numeric", "1", float("nan"), None),
    ("numeric:0.1", "1.1", 1, 1),
    ("numeric:0.1", "1.11", 1, 0),
    (Numeric(relative=0.05), "-104", -100, 1),
    ("json", '```json\n{"a": 1.0, "b": [0.1], "c": 2}\n```', {"a": 1, "b": [0.1]}, 1),
    ("json", '{"a": true}', '{"a": 1}', 0),
    ("json", '{"a": {"b": 1}}', '{"a": {"b": 2}}', 0),
    ("json", '{"a": 1, "b": "made up"}', '{"a": 1, "b": null}', 0),
    ("json", '{"a": [0.1]}', {"a": [np.float32(0.1)]}, 1),
    ("json", "not JSON", {"a": 1}, 0),
    ("json", "{}", "not JSON", None),
    ("json:a", '{"a": 1, "b": 1}', {"a": 1, "b": 2}, 1),
    ("json:typo", '{"a": 1}', {"a": 1}, None),
    ("tools", "stored", ["a"], None),
    ("result = expected", "a", "a", 1),
    ("result::INT / 4", "1", "a", 0.25),
    ("sql:NULLIF(1, 1)", "a", "a", None),
    (lambda result, other, scale=2: scale * len(result + other), "a", "b", 4),
    (lambda result, Other=None: Other == "x", "a", "b", 1),
    (lambda row: row["result"] == row["expected"], "a", "a", 1),
    (lambda result: (np.True_, "why"), "a", "a", 1),
    (lambda result: "no", "a", "a", None),
    (lambda result: float("nan"), "a", "a", None),
]


def test_scorers(ai):
    assert [(*case[:3], score(ai, *case[:3])) for case in CASES] == CASES


def test_nan_in_a_scorers_own_column_is_unscored(engine):
    data = pa.table({"question": ["a", "b"], "given": ["4", "4"], "gold": [4.0, float("nan")]})
    result = engine.register().evaluate(data, [{"response": "given"}], scorers=Exact(expected="gold"))
    assert result.to_arrow()["exact"].to_pylist() == [1, None]


def test_one_rows_exception_costs_only_its_score(ai, questions):
    rows = ai.evaluate(questions[:3], ["bot"], scorers=lambda id: 1 / id).to_arrow()
    assert rows["python"].to_pylist() == [None, 1, 0.5]
    assert rows["python_note"][0].as_py() == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(
    ("scorer", "expected", "passed"),
    [
        ("tools", ["b", "a"], 1),
        ("tools", "a, c", 0),
        ("tools", '["a"]', 1),
        ("tools", "[]", 0),
        ("tools:a", None, 1),
        (Tools(only=True), ["a"], 0),
        (Tools(ordered=True), ["b", "a"], 0),
        (Tools(ordered=True, only=True), ["a", "b"], 1),
    ],
)
def test_tools_called(ai, server, scorer, expected, passed):
    items = []
    for name in "ab":
        items.append({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": name, "output": "ok"})
    server.answer = lambda call: responses_reply("done", *items)
    result = ai.evaluate(pa.table({"question": ["q"], "answer": [expected]}), ["bot"], scorers=scorer)
    assert result.summary()["mean"].to_pylist() == [passed]
