"""The chat page in Chromium, on a real server whose model can follow a script."""

import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from pyllmtp.decode.target import ModelTarget
from tests.conftest import load
from tests.makers import made, synthetic
from tests.makers.projector import write_projector
from tests.programs import program
from tests.server.running import serving, wait_until

PHONE = {"viewport": {"width": 390, "height": 720}, "is_mobile": True, "has_touch": True}
SCREENS = {"desktop": {}, "phone": PHONE | {"color_scheme": "dark"}}
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def engine():
    return load(synthetic("tiny-tags"), mmproj=made(write_projector), n_ctx=512)


@pytest.fixture(scope="module")
def url(engine):
    with serving(engine, keys=["sesame"], prefix="/llm") as root:
        yield f"{root}/llm/"


@pytest.fixture(params=SCREENS)
def context(browser, request):
    errors, rights = [], ["clipboard-read", "clipboard-write"]
    with browser.new_context(**SCREENS[request.param], permissions=rights) as context:
        context.on("weberror", lambda error: errors.append(error.error))
        yield context
    assert not errors


@pytest.fixture
def page(context, url, engine):
    """After entering the key. Its `bodies` are the chat requests that it has sent."""
    page, requests = context.new_page(), []
    page.on("request", lambda sent: requests.append(sent))
    page.bodies = lambda: [r.post_data_json for r in requests if r.url.endswith("completions")]
    page.goto(url)
    page.get_by_label("API key").fill("sesame")
    press(page, "Use this key")
    expect(page.locator("#placement")).to_contain_text("100% on CPU")
    yield page
    assert all(sent.url.startswith((url, "data:")) for sent in requests)


@contextmanager
def held_after(engine, n_rounds):
    """The model waits after so many rounds. Each call of the result allows one more."""
    rounds, verify = threading.Semaphore(n_rounds), ModelTarget.verify
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ModelTarget, "verify", lambda *a: rounds.acquire(timeout=60) and verify(*a))
        try:
            yield rounds.release
        finally:
            wait_until(lambda: rounds.release() or engine.load == (0, 0))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def press(page, name):
    button(page, name).last.click()


def send(page, text, waits=True):
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/completions"):
        press(page, "Send")
    if waits:
        expect(button(page, "Send")).to_be_visible()


def set_up(page, **values):
    press(page, "Settings")
    for name, value in values.items():
        page.locator(f"[name={name}]").fill(value)
    press(page, "Done")


def attach(page, data):
    page.locator("#files").set_input_files({"name": "a", "mimeType": "image/bmp", "buffer": data})
    expect(page.locator("#attachments img")).to_be_visible()
