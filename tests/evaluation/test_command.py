"""`aiquery eval`."""

import json
import sys
from pathlib import Path

import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from aiquery.cli import main


@pytest.fixture
def command(server, questions, monkeypatch):
    """Runs the command, and gives its message, or None where its exit status is 0."""
    Path("aiquery.toml").write_text(f'[endpoints.bot]\nurl = "{server.url}"\nprotocol = "responses"\n')
    pyarrow.csv.write_csv(questions, "questions.csv")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["aiquery", "eval", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or None

    return run


@pytest.mark.slow
def test_compares_writes_and_resumes(command, server, capsys):
    Path("variants.toml").write_text('[polite]\nendpoint = "bot"\nprompt = "Please: {question}"\n')
    arguments = "questions.csv -e bot --variants variants.toml --run r --report r.html -o rows.parquet"
    for _ in range(2):
        assert command(*arguments.split()) is None
    assert "polite against bot on exact: inconclusive, -50.0 points" in capsys.readouterr().out
    assert sum(pq.read_table("rows.parquet")["exact"].to_pylist()) == 5
    assert "Please: q0" in Path("r.html").read_text()
    assert server.count == 20


def test_rows_written_as_csv_hold_no_formula(command, server):
    server.answer = lambda call: "=1+1"
    assert command("questions.csv", "-e", "bot", "-o", "rows.csv") is None
    assert pyarrow.csv.read_csv("rows.csv")["result"].to_pylist() == ["'=1+1"] * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--fail-under 0.5", None),
        ("--fail-under 0.51", "aiquery: bot has 0.5 on exact, which is under 0.51."),
        ("-s exact -s contains:echo --fail-under exact=0.5 --fail-under 1", None),
        (
            "-s sql:NULLIF(id='0',false) --fail-under 0.9",
            "aiquery: bot has 0.1 on sql, with 9 unscored rows as misses, which is under 0.9.",
        ),
    ],
)
def test_fail_under(command, options, message):
    assert command("questions.csv", "-e", "bot", "--report", "r.html", *options.split()) == message
    assert Path("r.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("questions.csv", "nothing to evaluate"),
        ("missing.csv -e bot", "no file missing.csv"),
        ("aiquery.toml -e bot", "Cannot tell the format"),
        ("questions.csv -e bot --fail-under nan", "--fail-under takes"),
        ("questions.csv -e bot --fail-under typo=1", "--fail-under takes"),
        ("questions.csv -e bot --report no/r.html", "Cannot write"),
        ("questions.csv -e bot -o questions.csv", "holds the questions"),
    ],
)
def test_a_mistake_shows_before_any_call(command, server, arguments, message):
    assert message in command(*arguments.split())
    assert server.count == 0


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("q[1].csv", "question,answer\n#1,007\nb,1.50\n", ["007", "1.50"]),
        ("q.csv", "\ufeffQuestion;Answer\r\n'a, b;yes\r\nc, d';no\r\n", ["yes", "no"]),
        ("q.csv", 'question,answer\n"a\nb","say ""x"" \\"\n', ['say "x" \\']),
        ("q.csv", "question, answer\na, Paris \n,\nb, Rome\n", ["Paris", "Rome"]),
        ("q.jsonl", '{"question": "a", "answer": 4}\n{"question": "b", "answer": 1.5}\n', ["4", "1.5"]),
        (
            "q.jsonl",
            '{"question": "a", "answer": {"DATE": ["2024-1-2"], "n": 1}}',
            [{"DATE": ["2024-1-2"], "n": 1}],
        ),
        ("q.csv", "\nquestion,answer\r\na,b\n  \nc,d\r", ["b", "d"]),
        ("q.csv", 'question, answer\n"a", "b, c"\n', ["b, c"]),
        pytest.param("q.csv", f"question,answer\na,{'b' * 3_000_000}", ["b" * 3_000_000], id="long"),
        ("q.csv", 'question,answer\n"a" ,"""b"" , c"  \n', ['"b" , c']),
        ("q.csv", '"question";"answer";"a, b, c"\n"a";"b";"c"\n', ["b"]),
        ("q.tsv", "question\tanswer\tnote (a, b, c)\na\tb\tc\n", ["b"]),
        ("q.tsv", 'question\tanswer\na, b\t5" wide\n', ['5" wide']),
        ("q.jsonl", '{"question": "a", "answer": 4}\n{"question": "b", "answer": "x"}\n', ["4", "x"]),
        ("q.json", '[{"question": "a", "answer": "2024-01-02T10:00:00Z"}]', ["2024-01-02T10:00:00Z"]),
        ("q.json", '[{"question": "a", "answer": "02-01-2024"}]', ["02-01-2024"]),
        ("q.json", '[{"question": "a", "answer": "9:05:00"}]', ["9:05:00"]),
    ],
)
def test_a_files_text_stays_as_it_is_written(command, name, text, expected):
    Path(name).write_bytes(text.encode())
    assert command(name, "-e", "bot", "-o", "rows.parquet") is None
    assert pq.read_table("rows.parquet")["expected"].to_pylist() == expected


def test_one_column_needs_no_quotes(command, server):
    Path("q.csv").write_text('question\nHello, world\n"a, b"\n')
    assert command("q.csv", "-e", "bot", "-s", "contains:echo") is None
    assert sorted(server.texts) == ["Hello, world", "a, b"]


@pytest.mark.parametrize("second", [{"b": 2}, {"a": "x"}])
def test_each_row_expects_its_own_json(command, second):
    rows = [({"a": 1}, {"a": 1, "b": 5}), (second, second)]
    Path("q.json").write_text(json.dumps([{"question": json.dumps(q), "answer": a} for a, q in rows]))
    Path("v.toml").write_text('[stored]\nresponse = "question"')
    assert command("q.json", "--variants", "v.toml", "-s", "json", "--fail-under", "1") is None


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "q.csv",
            b"question,answer\nHello, world,hi\nb,c",
            "Line 2 of q.csv does not fit the table: it has 3",
        ),
        ("q.csv", b'question,answer\nb,c\n"Go" he said,hi', "Line 3 of q.csv"),
        ("q.csv", b'question,answer\nb,"c\nd,e', "unexpected end"),
        ("q.csv", b"question,answer\n" + b"a,b\n" * 3000 + b"caf\xe9,c", "is not UTF-8"),
        ("q.csv", b"question,answer,answer\na,b,c", "two columns named 'answer'"),
        ("q.csv", b"", "no rows"),
        (
            "q.jsonl",
            b'{"question": "a", "answer": ["b", "c"]}\n{"question": "a", "answer": "b"}',
            "Only some values of 'answer' are arrays",
        ),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_an_unclear_file_is_refused(command, server, name, content, message):
    Path(name).write_bytes(content)
    assert message in command(name, "-e", "bot")
    assert server.count == 0
