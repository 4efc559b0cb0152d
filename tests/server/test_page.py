"""The chat page, in Chromium."""

import threading

import pytest
from playwright.sync_api import expect, sync_playwright

from pyllmtp.decode.target import ModelTarget
from tests.chat.scripted import scripted
from tests.conftest import load
from tests.makers import made, synthetic
from tests.makers.projector import bitmap, write_projector
from tests.programs import program
from tests.server.running import client_for, serving, wait_until

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
CODE = "if a < b:\n\n    print('**é𝄞**')"
PROSE = f"# Title\nSome **bold** and `x` {HOSTILE}"
ANSWER = f"Let me see.\n</think>\n\n{PROSE}\n\n```py\n{CODE}\n```\nDone."


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def engine():
    return load(synthetic("tiny-tags"), mmproj=made(write_projector), n_ctx=2048)


@pytest.fixture(scope="module")
def url(engine):
    with serving(engine, keys=["sesame"], prefix="/llm") as root:
        yield f"{root}/llm/"


@pytest.fixture
def page(browser, url, request):
    """After entering the key. Its `bodies` are the chat requests that it has sent."""
    with browser.new_context(**getattr(request, "param", {})) as context:
        page, requests, errors = context.new_page(), [], []
        page.on("request", lambda sent: requests.append(sent))
        page.on("pageerror", lambda error: errors.append(error))
        page.bodies = lambda: [r.post_data_json for r in requests if r.method == "POST"]
        page.goto(url)
        expect(page.get_by_role("alert", include_hidden=True)).to_contain_text("API key")
        page.get_by_label("API key").fill("sesame")
        page.get_by_role("button", name="Done").click()
        expect(page.locator("#placement")).to_contain_text("100% on CPU")
        yield page
        assert not errors and all(sent.url.startswith((url, "data:")) for sent in requests)


def send(page, text, waits=True):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()
    if waits:
        expect(page.get_by_role("button", name="Retry")).to_be_visible(timeout=60_000)


def test_an_answer_with_reasoning_code_and_its_drafts(page, engine):
    with scripted(engine, ANSWER):
        send(page, HOSTILE)
    for _ in range(2):
        expect(page.locator(".user")).to_have_text(HOSTILE)
        expect(page.get_by_text("Reasoning", exact=True).first).to_be_visible()
        assert page.locator("details p").text_content().strip() == "Let me see."
        expect(page.locator("details p")).to_be_hidden()
        assert page.locator("pre").text_content() == CODE
        paragraphs = page.locator(".content p").all_text_contents()
        assert paragraphs == [f"Title\nSome bold and x {HOSTILE}", "Done."]
        expect(page.locator("main img, main script")).to_have_count(0)
        assert page.locator("pre mark[data-source=script]").count() > 1
        figures = page.locator(".figures").text_content()
        assert all(word in figures for word in ("tokens/s", "depth", "accepted", "script"))
        assert page.title() == "tiny"
        page.reload()  # which keeps the conversation and the key
        expect(page).to_have_title("tiny")


def test_settings_the_drafting_switch_images_and_retry(page):
    page.get_by_role("button", name="Settings").click()
    for label, value in {
        "System prompt": "Be brief.",
        "Temperature": "0",
        "Max tokens": "20",
    }.items():
        page.get_by_label(label).fill(value)
    page.locator("[name=reasoning]").select_option("off")
    page.get_by_role("button", name="Done").click()
    page.get_by_role("switch").uncheck()
    page.locator("#files").set_input_files(
        {"name": "a", "mimeType": "image/bmp", "buffer": bitmap(1)}
    )
    expect(page.locator("#attachments img")).to_be_visible()
    send(page, "What is this?")
    expect(page.locator(".user img")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("cut off")
    expect(page.locator("mark")).to_have_count(0)

    page.get_by_role("switch").check()
    page.get_by_role("button", name="Retry").click()
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    expect(page.locator(".assistant")).to_have_count(1)
    send(page, "And then?")
    plain, retried, second = page.bodies()
    assert plain == retried | {"n_max": 0} and plain["temperature"] == 0
    assert plain["messages"][1]["content"][0]["image_url"]["url"].startswith("data:image/bmp")
    assert [m["role"] for m in second["messages"]] == ["system", "user", "assistant", "user"]
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_an_answer_streams_and_stop_ends_the_work(page, engine, monkeypatch):
    rounds, verify = threading.Semaphore(3), ModelTarget.verify
    monkeypatch.setattr(ModelTarget, "verify", lambda *a: rounds.acquire(timeout=30) and verify(*a))
    send(page, "Go on", waits=False)
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".figures")).to_contain_text("stopped")
    assert page.locator("details p").first.text_content()
    wait_until(lambda: rounds.release() or engine.load == (0, 0))


def test_a_refusal_is_shown_and_the_question_is_kept(page):
    send(page, "word " * 3000)
    expect(page.get_by_role("alert")).to_contain_text("context")
    expect(page.locator("article")).to_have_count(1)


PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "color_scheme": "dark"}


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_on_a_phone_in_dark_mode(page, engine):
    with scripted(engine, f"</think>\n\n{'long' * 40}\n```\n{'wide ' * 40}\n```"):
        send(page, "Hi")
    assert page.evaluate("() => document.querySelector('main').scrollWidth") == 360
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    expect(page.locator("body")).to_have_css("background-color", "rgb(21, 23, 28)")


def test_another_folder_in_place_of_the_page(tmp_path):
    for name in "index.html", ".secret":
        (tmp_path / name).write_text(name)
    with serving(load(), page_folder=tmp_path) as url, client_for(url) as http:
        assert http.get("/").text == "index.html" and http.get("/.secret").status_code == 404
