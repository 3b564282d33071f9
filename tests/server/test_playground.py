"""The playground and `--allow-origin` in a real browser. `make test-browser` installs its driver."""

import json
import shutil

import pytest

from surecall.messages import ToolCall
from surecall.testing import ScriptedEngine, call
from tests.scored_events import patch_confidences
from tests.server.live_server import CHAT, build_request_body, run_test_server

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="requires `chromium` on PATH")
sync_api = pytest.importorskip("playwright.sync_api", reason="requires playwright: run `make test-browser`")

MARKUP = "<img src=x onerror=\"document.title='run'\"></script><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def page(browser):
    with browser.new_page() as page:
        script_errors = []
        page.on("pageerror", script_errors.append)
        yield page
        assert script_errors == []


def run_question(page):
    page.click("#run")
    page.wait_for_selector("#run:enabled")


def test_page_shows_the_calls_the_prompts_and_each_repair(page):
    engine = ScriptedEngine([call("get_weather", {"city": city, "days": 3}) for city in (7, "Oslo")])
    with run_test_server(engine) as client:
        page.goto(str(client.base_url))
        run_question(page)
    assert page.locator(".call h3, .call pre").all_text_contents() == [
        "get_weather",
        '{"city": "Oslo", "days": 3}',
    ]
    assert page.locator(".prompt").all_text_contents() == engine.prompts
    assert "city: 7 is not of type 'string'" in page.text_content(".attempt li")
    assert "Repairs1" in page.text_content("#statistics")


def test_page_shows_confidences_and_withheld_calls(page, monkeypatch):
    patch_confidences(monkeypatch, 0.5, withheld_call=ToolCall("get_weather", MARKUP))
    with run_test_server(ScriptedEngine([call("get_weather", {"city": "Oslo"})])) as client:
        page.goto(str(client.base_url))
        run_question(page)
    assert page.text_content(".call .muted") == "Confidence 50.0% · city 100.0%"
    assert page.locator(".withheld > *").all_text_contents() == [
        "Withheld get_weather: no value was given for city",
        MARKUP,
        "Confidence 12.3% · city 20.0%",
    ]


def test_user_and_model_text_stays_text(page):
    engine = ScriptedEngine(
        [
            [MARKUP, call("save", {"id": 2**63 + 1, "note": "<i>1</i><i>2</i>"})],
            call("save", {"id": 2**63 + 1, "note": [MARKUP]}),
        ]
    )
    tool = {
        "name": "save",
        "description": MARKUP,
        "inputSchema": {"properties": {"id": {"const": 2**63 + 1}, "note": {"type": "array"}}},
    }
    with run_test_server(engine) as client:
        page.goto(str(client.base_url))
        page.fill("#question", MARKUP)
        page.fill("#tools", json.dumps({"tools": [tool]}))
        run_question(page)
    assert page.text_content("#text") == MARKUP
    assert str(2**63 + 1) in engine.prompts[0]
    assert str(2**63 + 1) in page.text_content(".call")
    assert page.locator("img, b, i").count() == 0


def test_page_asks_for_the_key_and_shows_errors(page):
    with run_test_server(ScriptedEngine(lambda prompt: call("get_weather")), api_key="secret") as client:
        page.goto(str(client.base_url))
        run_question(page)
        assert "API key" in page.text_content("#error")
        page.fill("#key", "secret")
        run_question(page)
        assert "still invalid" in page.text_content("#error")
        assert page.locator(".attempt").count() > 1
        page.fill("#tools", "[{")
        run_question(page)
        assert "not valid JSON" in page.text_content("#error")


@pytest.mark.parametrize("is_allowed", [False, True])
def test_another_page_reaches_the_model_only_from_an_allowed_origin(page, is_allowed):
    engine = ScriptedEngine(["Hello."])
    script = """([url, body]) =>
        fetch(url, {method: "POST", body, headers: {"content-type": "application/json"}})
        .then((response) => response.status, () => "blocked")"""
    with run_test_server(ScriptedEngine([])) as page_server:
        page_origin = str(page_server.base_url)
        with run_test_server(engine, allowed_origins=[page_origin] if is_allowed else []) as client:
            page.goto(f"{page_origin}/health")
            status = page.evaluate(script, [f"{client.base_url}{CHAT}", json.dumps(build_request_body(CHAT))])
    assert (status, len(engine.prompts)) == ((200, 1) if is_allowed else ("blocked", 0))
