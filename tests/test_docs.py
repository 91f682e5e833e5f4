"""The examples in the README and the manual run, and the references are whole."""

import json
import re
import shutil
import tomllib
from pathlib import Path

import duckdb
import pytest
import typer

import aiquery
from aiquery.cli import app
from aiquery.functions import SIGNATURES
from aiquery.functions.results import Invocation
from aiquery.settings import McpServer, Server
from tests.stand_ins.counting import echo

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(
    r"(?P<marked><!-- not run: .+? -->\n)?^```(?P<language>\w+)\n(?P<code>.*?)^```", re.M | re.S
)
# What the examples take for granted.
MODELS = ("local", "big", "llm")
AGENTS = ("bot", "bot-v1", "bot-v2", "support")
TABLES = ("questions", "letters", "reviews", "replies")
ROW = """
    SELECT i AS id, 'Why?' AS question, question AS q, question AS text, 'So.' AS answer, answer AS reply,
        answer AS source, answer AS logged_answer, answer AS context, 'en' AS language, '["order_status"]' AS tools
    FROM range(3) t(i)"""


def fitting(schema):
    if "enum" in schema or "anyOf" in schema:
        return schema["enum"][0] if "enum" in schema else fitting(schema["anyOf"][0])
    if "properties" in schema:
        return {name: fitting(field) for name, field in schema["properties"].items()}
    kind = schema["type"] if isinstance(schema["type"], str) else schema["type"][0]
    return {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": []}[kind]


def answer(call):
    asked = call.body.get("response_format", {}).get("json_schema") or call.body.get("text", {}).get("format")
    return json.dumps(fitting(asked["schema"])) if asked else echo(call)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run(page, server, con, tmp_path, request):
    server.answer = answer
    declared = [(name, "chat") for name in MODELS] + [(name, "responses") for name in AGENTS]
    (tmp_path / "aiquery.toml").write_text(
        "".join(
            f'[endpoints.{name}]\nurl = "{server.url}"\nprotocol = "{kind}"\nmodel = "m"\n'
            for name, kind in declared
        )
    )
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    names = {"aiquery": aiquery, "con": con, "ai": aiquery.register(con)}
    for block in BLOCK.finditer(page.read_text()):
        code = re.sub(r"http://127\.0\.0\.1:\d+", server.url, block["code"])
        if block["language"] == "toml" and not block["marked"]:
            aiquery.Settings.model_validate(tomllib.loads(code))
        elif block["language"] == "python":
            compiled = compile(code, page.name, "exec")
            if not block["marked"]:
                names |= {"spark": request.getfixturevalue("spark")} if "spark" in code else {}
                add_tables(names["con"])
                exec(compiled, names)
        elif block["language"] == "sql" and not block["marked"]:
            add_tables(names["con"])
            for statement in duckdb.extract_statements(code):
                names["con"].execute(statement).fetchall()
    for connection in filter(None, (con, names["con"], names.get("spark"))):
        aiquery.register(connection).close()


def add_tables(con):
    for table in TABLES:
        con.execute(f"CREATE TABLE IF NOT EXISTS {table} AS {ROW}").fetchall()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def section(page, heading):
    """The text from that heading to the next, or nothing."""
    parts = re.split(r"^#+ ", (ROOT / "docs" / f"{page}.md").read_text(), flags=re.M)
    return next((part for part in parts if part.startswith(heading)), "")


def listed(text):
    """What stands in backticks in the first column of its tables."""
    return {name for cell in re.findall(r"^\| (.*?) \|", text, re.M) for name in re.findall("`(.*?)`", cell)}


def test_the_reference_has_every_function_and_argument_and_no_other():
    arguments = {name: [p.name for p in s.parameters if p.name[0] != "_"] for name, s in SIGNATURES.items()}
    assert (
        listed(section("sql", "`ai_query(")) == {*arguments.pop("ai_query")} == {*arguments.pop("ai_invoke")}
    )
    assert listed(section("sql", "`ai_invoke(")) == set(Invocation.type.names)
    conversation = re.findall(r"`(\w+)`", section("sql", "`ai_conversation("))
    assert ["endpoint", "turns", *conversation] == arguments.pop("ai_conversation")

    tasks = section("sql", "Task functions")
    options = re.findall(r"`(\w+)(?:`| =>)", tasks.partition("|")[0].replace("`default_endpoint`", ""))
    calls = [re.findall(r"\w+", call) for call in listed(tasks)]
    assert {name: list(dict.fromkeys([*own, *options])) for name, *own in calls} == arguments


def test_the_reference_has_every_setting_and_no_other():
    settings = listed(section("settings", "The registration") + section("settings", "Limits"))
    assert settings == aiquery.Settings.model_fields.keys()
    assert (
        listed(section("settings", "Endpoints").partition("| Key")[2]) == aiquery.Endpoint.model_fields.keys()
    )
    tables = re.findall(r"^\| Key.*?\n\n", (ROOT / "docs" / "supervisor.md").read_text(), re.M | re.S)
    keys = [{key for key in listed(table) if not key.startswith(("-", "["))} for table in tables]
    assert keys == [McpServer.model_fields.keys(), Server.model_fields.keys()]


def test_the_reference_has_every_command_and_option_and_no_other():
    rows = re.findall(r"^\| `aiquery (\w+)(.*)", section("cli", "The command line"), re.M)
    texts = {name: " ".join([row, *listed(section("cli", f"`aiquery {name}`"))]) for name, row in rows}
    documented = {
        name: {"--config", *re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text)} for name, text in texts.items()
    }
    assert documented == {
        name: {option for parameter in command.params for option in parameter.opts if option.startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }
