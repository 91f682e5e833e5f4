"""The report, in a real browser."""

import shutil

import pyarrow as pa
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.stand_ins.counting import echo, status

HOSTILE = '</script><!--<script>window.hit = 1</script><img src="x" onerror="window.hit = 1"> $x$ &amp;'
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("There is no `chromium` on PATH. Install it to test the report in a browser.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=[*OFFLINE, "--disable-gpu"])


@pytest.fixture
def opened(browser):
    """Opens a result's report. The page has to run without an error, and to load nothing else."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("/report.html") or problems.append(request.url))

    def open_report(result):
        page.goto(result.report("report.html").absolute().as_uri())
        return page

    yield open_report
    page.close()
    assert not problems


def keys(page):
    return page.locator(".row .key").all_inner_texts()


def test_regressions_come_first_and_rows_can_be_filtered(opened, ai, server, questions):
    changed = {"q8": "Wrong", "q3": "other", "q5": status(400, "too long")}
    server.answer = lambda call: changed.get(call.text, echo(call)) if "chat" in call.path else echo(call)
    page = opened(ai.evaluate(questions, ["bot", "model"], scorers=["exact", "id <> 2 OR variant = 'bot'"]))

    assert keys(page)[:3] == ["8", "5", "3"]
    assert page.locator(".row").first.locator(".answer .text").all_inner_texts() == ["echo: q8", "Wrong"]
    expect(page.locator("#scores .bar")).to_have_count(4)
    expect(page.locator("#latency .histogram")).to_have_count(2)
    for show, expected in {"regressed": ["8"], "improved": ["3"], "failed": ["5"], "unscored": []}.items():
        page.select_option("#show", show)
        assert keys(page) == expected
    page.select_option("#show", "all")
    page.fill("#search", "TOO LONG")
    assert keys(page) == ["5"]
    expect(page.locator("#count")).to_have_text("1 of 10 rows")
    page.fill("#search", "")
    page.select_option("#scorer", "sql")
    assert keys(page)[:2] == ["2", "5"]


@pytest.mark.parametrize("in_a_callers_trace", [False, True])
def test_a_row_opens_its_own_waterfalls(
    opened, duckdb_engine, server, questions, monkeypatch, in_a_callers_trace
):
    if in_a_callers_trace:
        monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    server.answer = lambda call: status(503) if call.text == "q1" and not call.repeat else echo(call)
    result = duckdb_engine.register(trace_destination="main.a.b").evaluate(questions[:2], ["bot"])
    row = opened(result).locator(".row").first

    expect(row.locator(".span")).to_have_count(0)
    row.get_by_role("button", name="Traces").click()
    assert row.locator(".span summary > :first-child").all_inner_texts() == [
        "ai_invoke AGENT",
        "POST 503",
        "POST 200",
    ]
    expect(row).to_contain_text(result.to_arrow()["trace_id"][1].as_py())
    row.locator(".span summary").first.click()
    expect(row.locator("pre.input")).to_be_visible()
    expect(row.locator("pre.input")).to_contain_text("q1")


def test_markup_stays_text(opened, duckdb_engine):
    data = pa.table({"id": [HOSTILE], "question": [HOSTILE], "answer": [HOSTILE]})
    result = duckdb_engine.register(trace_destination="main.a.b").evaluate(
        data,
        {HOSTILE: "bot", "b": {"response": "answer"}},
        scorers={HOSTILE: lambda result, expected: (result == expected, result)},
        run=HOSTILE,
    )
    page = opened(result)
    page.get_by_role("button", name="Traces").click()
    assert page.locator(".answer .text").all_inner_texts() == [f"echo: {HOSTILE}", HOSTILE]
    assert page.locator("h1").inner_text() == HOSTILE
    assert (page.evaluate("window.hit"), page.locator("img").count(), page.locator("script").count()) == (
        None,
        0,
        2,
    )

    for shown in result, result.compare():
        page.set_content(shown._repr_html_())
        assert HOSTILE in page.inner_text("table") and not page.locator("img, script").count()


def test_a_long_report_grows_on_demand(opened, ai):
    data = pa.table({"question": list(map(str, range(70))), "answer": ["x"] * 70})
    page = opened(ai.evaluate(data, [{"response": "question"}], repeats=2))
    assert len(keys(page)) == 50
    page.click("#more")
    assert len(keys(page)) == 70
    expect(page.locator("#more")).to_be_hidden()


def test_a_report_of_nothing_but_failures(opened, ai, server, questions):
    server.answer = lambda call: status(400, "refused")
    page = opened(ai.evaluate(questions, ["bot", "model"]))
    expect(page.locator("#scores")).to_contain_text("0.0% 0 of 10 scored")
    expect(page.locator(".answer .error")).to_have_count(20)
