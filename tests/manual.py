"""Follows a page of the manual as a reader would, and compares what happens with what the page shows.

docs/testing.md has the conventions.
"""

import ast
import collections
import contextlib
import dataclasses
import doctest
import io
import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
import tokenize
import tomllib
from pathlib import Path

import duckdb
import pytest

import aiquery
from tests.stand_ins.counting import chat_reply, echo, status

ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(
    r"(?P<marks>(?:^<!-- [^\n]+ -->\n)*)^```(?P<language>\w*)\n(?P<code>.*?)^```", re.M | re.S
)
_MARK = re.compile(r"<!-- (?:(not run|given|output of): (.+)|(figures vary)) -->")
_CALLS = re.compile(r"(\d+) calls?$")
_PROGRAMS = {"python": [sys.executable], "aiquery": [sys.executable, "-m", "aiquery"]}

# What the examples take for granted.
MODELS = ("local", "big", "llm")
AGENTS = ("bot", "bot-v1", "bot-v2", "support")
TABLES = ("questions", "letters", "reviews", "replies")
ROWS = """
    SELECT i AS id, 'Why?' AS question, question AS q, question AS text, 'So.' AS answer, answer AS reply,
        answer AS source, answer AS logged_answer, answer AS context, 'en' AS language, '["order_status"]' AS tools
    FROM range(10) t(i)"""


def fitting(schema):
    if "enum" in schema or "anyOf" in schema:
        return schema["enum"][0] if "enum" in schema else fitting(schema["anyOf"][0])
    if "properties" in schema:
        return {name: fitting(field) for name, field in schema["properties"].items()}
    kind = schema["type"] if isinstance(schema["type"], str) else schema["type"][0]
    return {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": []}[kind]


def answer(call):
    """A value of the type that was asked for, the tables' right answer, or else an echo."""
    asked = call.body.get("response_format", {}).get("json_schema") or call.body.get("text", {}).get("format")
    if asked:
        return json.dumps(fitting(asked["schema"]))
    return "So." if call.text == "Why?" else echo(call)


GIVEN = {
    "a context of 512 tokens": lambda call: chat_reply("Yes") | {"usage": {"prompt_tokens": 512}},
    "one Yes among the answers": lambda call: "No" if call.repeat else "Yes",
    "a gateway timeout": lambda call: status(504, "Gateway Timeout"),
}
"""How the stand-in answers a block that is marked `given`."""


def progress_in_an_outage(reader):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    reader.server.answer = lambda call: "Yes" if "down" in terminal.getvalue() else status(503)
    with contextlib.redirect_stderr(terminal), pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "200")
        reader.names["ai"].sql("SELECT ai_query('bot', 'Hello')").fetchall()
    return next(line for line in terminal.getvalue().split("\r") if "down" in line)


OUTPUT_OF = {"the progress line in an outage": progress_in_an_outage}
"""What gives a text block that has no example on its page."""


class PageIsWrong(AssertionError):
    pass


@dataclasses.dataclass
class Block:
    line: int
    language: str
    code: str
    marks: dict[str, str]
    output: "Block | None" = None


def blocks_of(text):
    """Each text block that follows an example under the same heading is that example's `output`."""
    blocks, end = [], 0
    for match in _BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("language")) + 1
        marks = {name or flag: value for name, value, flag in _MARK.findall(match["marks"])}
        block = Block(line, match["language"], match["code"], marks)
        follows_an_example = (
            blocks
            and blocks[-1].language in {"python", "sql"}
            and not blocks[-1].output
            and not re.search(r"^#+ ", text[end : match.start()], re.M)
        )
        if block.language == "text" and follows_an_example and not {"not run", "output of"} & {*marks}:
            blocks[-1].output = block
        else:
            blocks.append(block)
        end = match.end()
    return blocks


def matches(shown, given, figures_vary=False):
    shown, given = (" ".join(text.split()) for text in (shown, given))
    if figures_vary:
        shown, given = (re.sub(r"\d+(?:[,.]\d+)*", "0", text) for text in (shown, given))
    flags = doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1
    return doctest.OutputChecker().check_output(shown, given, flags)


class Reader(contextlib.ExitStack):
    """Works in the current folder. `fixture` gives a pytest fixture by its name."""

    def __init__(self, fixture):
        super().__init__()
        self.fixture, self.server = fixture, fixture("server")
        self._servers = {}
        """The real address of each server that the page has started, by the address that the page gives it."""

    def follow(self, text):
        con = self.fixture("con")
        self.fixture("monkeypatch").setenv("OPENAI_BASE_URL", self.server.url)
        shutil.copytree(ROOT / "examples", "examples")
        con.sql(ROWS).write_csv("questions.csv")
        self._write_settings()
        self.names = {"aiquery": aiquery, "con": con, "ai": aiquery.register(con)}
        self.callback(self._unregister)
        for block in blocks_of(text):
            if "not run" not in block.marks:
                self.server.answer = GIVEN[block.marks["given"]] if "given" in block.marks else answer
                self._check(block)
            elif block.language == "python":
                compile(block.code, f"the block at line {block.line}", "exec")

    def _check(self, block):
        match block.language:
            case "python" | "sql":
                self._example(block)
            case "console":
                self._transcript(block)
            case "toml":
                aiquery.Settings.model_validate(tomllib.loads(block.code))
            case "text" if "output of" in block.marks:
                self._compare(block, block.code, OUTPUT_OF[block.marks["output of"]](self))
            case _:
                raise PageIsWrong(f"Line {block.line}: nothing checks this block. See docs/testing.md.")

    def _compare(self, block, shown, given):
        for address, real in self._servers.items():
            given = given.replace(real, address)
        if not matches(shown, given, "figures vary" in block.marks):
            raise PageIsWrong(f"Line {block.line}: the page shows\n{shown}\nbut the example gives\n{given}")

    def _example(self, block):
        for table in TABLES:
            self.names["con"].execute(f"CREATE TABLE IF NOT EXISTS {table} AS {ROWS}").fetchall()
        run = self._python if block.language == "python" else self._sql
        comments = Comments(self.server)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            try:
                run(self._with_real_addresses(block.code), comments)
            except Exception as raised:
                error = aiquery.own_error(raised) or raised
                if not (block.output and block.output.code.startswith(f"{type(error).__name__}: ")):
                    raised.add_note(f"In the block at line {block.line} of the page.")
                    raise
                print(f"{type(error).__name__}: {error}")
        for shown, given in comments.comparisons():
            self._compare(block, shown, given)
        if block.output:
            self._compare(block.output, block.output.code, printed.getvalue())

    def _python(self, code, comments):
        if "spark" in code:
            self.names["spark"] = self.fixture("spark")
        tree = comments.in_python(code)
        self.names["_watch"] = comments.watch
        exec(compile(tree, "the example", "exec"), self.names)

    def _sql(self, code, comments):
        for number, statement in comments.in_sql(code):
            with comments.watch(number):
                # Printing a plain relation runs it, once.
                if (relation := self.names["con"].sql(statement)) is not None:
                    print(relation)

    def _transcript(self, block):
        before, *parts = re.split(r"^\$ (.*)\n", block.code, flags=re.M)
        if before:
            raise PageIsWrong(f"Line {block.line}: a transcript starts with `$ `.")
        for command, shown in zip(parts[::2], parts[1::2], strict=True):
            program, *arguments = shlex.split(command, comments=True)
            run = self._start_server if "--port" in arguments else self._run
            given = run([*_PROGRAMS[program], *arguments])
            if shown.strip():
                self._compare(block, shown, given)

    def _run(self, command):
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if ended.returncode:
            raise PageIsWrong(f"{shlex.join(command)} ends with status {ended.returncode}:\n{ended.stdout}")
        return ended.stdout

    def _start_server(self, command):
        """Starts it on a free port, and gives its first line, which has to name its address."""
        place = command.index("--port") + 1
        port, command[place] = command[place], "0"
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        self.callback(process.kill)
        line = process.stdout.readline()
        (self._servers[f"http://127.0.0.1:{port}"],) = re.findall(r"http://127\.0\.0\.1:\d+", line)
        self._write_settings()
        return line

    def _with_real_addresses(self, text):
        return re.sub(
            r"http://127\.0\.0\.1:\d+", lambda url: self._servers.get(url[0], self.server.url), text
        )

    def _write_settings(self):
        declared = dict.fromkeys(MODELS, f'url = "{self.server.url}"\nprotocol = "chat"\nmodel = "m"')
        declared |= dict.fromkeys(AGENTS, f'url = "{self.server.url}"\nprotocol = "responses"')
        example_agent = self._with_real_addresses("http://127.0.0.1:8000")
        declared["shop"] = f'url = "{example_agent}"\nprotocol = "responses"'
        Path("aiquery.toml").write_text(
            "".join(f"[endpoints.{name}]\n{keys}\n" for name, keys in declared.items())
        )

    def _unregister(self):
        for connection in filter(None, (self.fixture("con"), self.names["con"], self.names.get("spark"))):
            aiquery.register(connection).close()


class Comments(ast.NodeTransformer):
    """The comments of one example that say how many calls a statement makes, or what it prints."""

    def __init__(self, server):
        self._server = server
        self._by_line = {}
        self._counts, self._prints = {}, {}
        self._calls, self._printed = collections.Counter(), collections.defaultdict(str)

    def in_python(self, code):
        """The code's tree, in which each statement with such a comment stands in `with _watch(line):`."""
        tokens = tokenize.generate_tokens(io.StringIO(code).readline)
        self._note({token.start[0]: token.string[1:] for token in tokens if token.type == tokenize.COMMENT})
        return ast.fix_missing_locations(self.visit(ast.parse(code)))

    def in_sql(self, code):
        """Each statement, with the number of its last line."""
        lines = code.splitlines()
        self._note({number: line.partition("-- ")[2] for number, line in enumerate(lines, 1)})
        tokens = [start for start, _ in duckdb.tokenize(code)]
        ends = [start + 1 for start in tokens if code[start] == ";"]
        for start, end in itertools.pairwise([0, *ends, len(code)]):
            if inside := [token for token in tokens if start <= token < end]:
                yield code.count("\n", 0, inside[-1]) + 1, code[start:end]

    def _note(self, comments):
        self._by_line = {line: comment.strip() for line, comment in comments.items()}
        self._counts = {
            line: found[1] for line, text in self._by_line.items() if (found := _CALLS.search(text))
        }

    def visit_Expr(self, statement):
        line = statement.end_lineno
        if line in self._by_line.keys() - self._counts.keys() and ast.unparse(statement).startswith("print("):
            self._prints[line] = self._by_line[line]
        if line not in self._counts | self._prints:
            return statement
        return ast.With([ast.withitem(ast.parse(f"_watch({line})", mode="eval").body)], [statement])

    visit_Assign = visit_Expr

    @contextlib.contextmanager
    def watch(self, line):
        calls, printed = self._server.count, sys.stdout.tell()
        try:
            yield
        finally:
            self._calls[line] += self._server.count - calls
            self._printed[line] += sys.stdout.getvalue()[printed:]

    def comparisons(self):
        """Pairs of what a comment says and what happened."""
        for line, count in self._counts.items():
            yield (
                f"{count} calls",
                f"{self._calls[line]} calls" if line in self._calls else "no statement ran",
            )
        for line, shown in self._prints.items():
            yield shown, self._printed.get(line, "no statement ran")
