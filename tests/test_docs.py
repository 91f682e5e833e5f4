"""The examples in the README and the manual give what they show, and the references are whole."""

import re

import pytest
import typer

import aiquery
from aiquery.cli import app
from aiquery.functions import SIGNATURES
from aiquery.functions.results import Invocation
from aiquery.settings import McpServer, Server
from tests.manual import ROOT, PageIsWrong, Reader, blocks_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with_examples():
    for page in PAGES:
        text = page.read_text()
        if page.name == "architecture.md":  # whose text blocks are diagrams
            text = text.replace("```text", "<!-- not run: a diagram -->\n```text")
        if blocks := [block for block in blocks_of(text) if "not run" not in block.marks]:
            starts_a_process = any(
                block.language == "console" or (block.language == "python" and "spark" in block.code)
                for block in blocks
            )
            yield pytest.param(text, id=page.name, marks=[pytest.mark.slow] if starts_a_process else [])


@pytest.fixture
def reader(request, con, server):
    with Reader(request.getfixturevalue) as reader:
        yield reader


@pytest.mark.slow
@pytest.mark.parametrize("text", list(pages_with_examples()))
def test_examples_give_what_the_page_shows(reader, text):
    reader.follow(text)


def block(language, code, mark=None):
    return (f"<!-- {mark} -->\n" if mark else "") + f"```{language}\n{code}\n```\n"


TWICE = "SELECT ai_query('bot', 'Hi') AS r FROM range(2)"
SUM = block("python", "print('sum:', 1 + 1)")
FAILS = block("sql", "SELECT ai_query('bot', 'Hi')", "given: a gateway timeout")
WRONG_PAGES = {
    "a text block": (SUM + block("text", "sum: 3"), "gives\nsum: 2"),
    "a line left out": (block("python", "print(1); print(2)") + block("text", "1"), "gives\n1\n2"),
    "the words around an ellipsis": (SUM + block("text", "product: ..."), "gives\nsum: 2"),
    "the words around a figure": (SUM + block("text", "product: 3", "figures vary"), "gives\nsum: 2"),
    "a table": (block("sql", TWICE) + block("text", "... │ Hi │ ..."), "echo: Hi"),
    "a printed value": (block("python", "print(1 + 1)  # 3"), "gives\n2"),
    "a print that never runs": (block("python", "if False:\n    print(1)  # 1"), "no statement ran"),
    "calls from Python": (
        block("python", f'rows = ai.sql("{TWICE}").fetchall()  # 1 call'),
        "gives\n2 calls",
    ),
    "calls from SQL": (block("sql", f"SELECT ';';  -- 0 calls\n{TWICE};  -- so: 3 calls"), "gives\n2 calls"),
    "calls of no statement": (block("python", "# 0 calls\npass"), "no statement ran"),
    "an error's message": (FAILS + block("text", "RowError: ... HTTP 500 ..."), "HTTP 504"),
    "an error that never comes": (SUM + block("text", "RowError: ..."), "gives\nsum: 2"),
    "a transcript": (block("console", "$ python -c 'print(2)'\n3"), "gives\n2"),
    "a command that fails": (block("console", "$ python -c 'exit(3)'"), "status 3"),
    "output with no example": (SUM + "## Next\n" + block("text", "sum: 2"), "nothing checks"),
    "a block with no language": (block("", "aiquery runs"), "nothing checks"),
    "a mark with no reason": (block("text", "sum: 2", "not run"), "nothing checks"),
}


@pytest.mark.parametrize(("text", "complaint"), WRONG_PAGES.values(), ids=WRONG_PAGES)
def test_a_wrong_page_is_caught(reader, text, complaint):
    with pytest.raises(PageIsWrong, match=complaint):
        reader.follow(text)


def test_an_ellipsis_does_not_hide_an_error(reader):
    with pytest.raises(ZeroDivisionError):
        reader.follow(block("python", "1 / 0") + block("text", "..."))


def test_the_table_of_reasoning_shows_real_results(duck, server):
    rows = re.findall(r"^\| `(.*?)`.*? \| (.*) \|$", section("sql", "Reasoning is left out"), re.M)
    assert rows
    duck.register()
    for written, shown in rows:
        server.answer = lambda call, written=written: written
        result = duck.value("SELECT ai_query('model', 'Mask it.', failOnError => false)")["result"]
        assert result == {"A row error": None, "All of it": written}.get(shown, shown.strip("`"))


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
