"""How the chat page shows and copies answers, and its controls."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.chat.scripted import scripted
from tests.conftest import load
from tests.makers.projector import bitmap
from tests.page.conftest import attach, button, held_after, press, send, set_up
from tests.router.test_router import routing
from tests.server.running import client_for, serving

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script>'
CODE = "if a < b:\n\n    print('**é𝄞**')"
MARKDOWN = f"""# Title
Some **bold**, *slanted* and [a link](http://a.test) {HOSTILE}

> Quoted

| a | b |
|---|--:|
| 1 | 2 |

1. First
2. Second
   ```py
{"".join(f"   {line}" for line in CODE.splitlines(keepends=True))}
   ```
"""
_COLOURS = """nodes => nodes.map(node => {
    const layers = [getComputedStyle(node).color];
    for (; node; node = node.parentElement) layers.push(getComputedStyle(node).backgroundColor);
    return layers.map(colour => [...colour.match(/[\\d.]+/g).map(Number), 1].slice(0, 4));
})"""


def clipboard(page):
    return page.evaluate("(window.clipboard ?? navigator.clipboard).readText()")


def contrast(text, *backgrounds):
    """By WCAG's formula."""
    behind = np.zeros(3)
    for *colour, alpha in reversed(backgrounds):
        behind = alpha * np.array(colour) + (1 - alpha) * behind
    linear = ((np.array([text[:3], behind]) / 255 + 0.055) / 1.055) ** 2.4
    dark, light = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (light + 0.05) / (dark + 0.05)


def test_an_answer_with_reasoning_markdown_and_its_drafts(page, engine):
    with scripted(engine, f"Let me *see*.\n</think>\n\n{MARKDOWN}"):
        send(page, HOSTILE)
    for _ in range(2):
        expect(page.locator(".user")).to_have_text(HOSTILE)
        shown = {"h1": "Title", "strong": "bold", "em": "slanted", "blockquote": "Quoted"}
        shown |= {"a[href='http://a.test']": "a link", "td.right": "2", "li:first-child": "First"}
        for selector, text in (shown | {"li pre": CODE}).items():
            expect(page.locator(f".content {selector}")).to_have_text(text)
        expect(page.locator(".content")).to_contain_text(HOSTILE)
        expect(page.locator("main img, main script")).to_have_count(0)
        page.locator("summary").click()
        expect(page.locator("details em")).to_have_text("see")
        assert page.locator("pre mark[data-source=script]").count() > 1
        figures = page.locator(".figures").text_content()
        assert all(word in figures for word in ("tokens/s", "depth", "accepted", "script"))
        page.reload()  # which keeps the conversation and the key
        expect(page).to_have_title("tiny")
    for name, text in {"Copy code": CODE, "Copy": MARKDOWN.strip()}.items():
        press(page, name)
        expect(page.get_by_role("status")).to_have_text("Copied")
        assert clipboard(page).strip() == text
    press(page, "Legend")
    expect(page.locator("#legend dt")).to_have_text(["head", "lookup", "others", "depth"])
    labels = page.locator("mark, .figures span, button, #placement, a")
    assert min(contrast(*layers) for layers in labels.evaluate_all(_COLOURS)) >= 4.5


@pytest.mark.parametrize("is_plain_http", [False, True])
def test_code_is_copied_while_it_streams(page, engine, is_plain_http):
    if is_plain_http:  # where the browser leaves this out
        page.evaluate(
            "window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard"
        )
    lines = "".join(f"line {number}\n" for number in range(40))
    with scripted(engine, f"</think>\n\n```\n{lines}```"), held_after(engine, 8) as go_on:
        send(page, "Hi", waits=False)
        expect(page.locator("pre")).to_contain_text("line 2")
        button(page, "Copy code").hover()
        page.mouse.down()
        with page.expect_response(lambda reply: "line 9" in (reply.request.post_data or "")):
            go_on(10)
        page.mouse.up()
        expect(page.get_by_role("status")).to_have_text("Copied")
        assert clipboard(page).startswith("line 0\nline 1\nline 2")


def test_a_double_click_sends_once_and_stop_ends_the_work(page, engine):
    with held_after(engine, 3):
        page.get_by_label("Message").fill("Go on")
        button(page, "Send").dblclick(delay=50)
        expect(page.locator(".figures")).to_contain_text("tokens/s")
        press(page, "Stop")
        expect(page.locator(".figures")).to_contain_text("stopped")
    assert len(page.bodies()) == 1


def test_settings_the_drafting_switch_images_and_retry(page):
    set_up(page, system="Be brief.", temperature="0", max_tokens="20", top_p="0.5")
    press(page, "Settings")
    page.locator("[name=reasoning]").select_option("off")
    page.get_by_label("Top p").fill("7")
    page.keyboard.press("Escape")
    expect(page.get_by_label("Top p")).to_have_value("0.5")
    page.get_by_role("switch").uncheck()
    attach(page, bitmap(1))
    send(page, "What is this?")
    expect(page.locator(".user img")).to_be_visible()
    expect(page.locator(".figures")).to_contain_text("cut off at the token limit")
    expect(page.locator("main mark")).to_have_count(0)

    page.get_by_role("switch").check()
    press(page, "Retry")
    expect(button(page, "Other answer")).to_be_visible()
    send(page, "And then?")
    plain, retried, second = page.bodies()
    assert plain == retried | {"n_max": 0}
    assert (plain["temperature"], plain["top_p"], plain["enable_thinking"]) == (0, 0.5, False)
    assert plain["messages"][1]["content"][0]["image_url"]["url"].startswith("data:image/bmp")
    assert [m["role"] for m in second["messages"]] == ["system", "user", "assistant", "user"]


def test_a_full_context_is_named_and_the_controls_stay_in_place(page, engine):
    with scripted(engine, f"</think>\n\n{'long' * 40}\n```\n{'wide ' * 600}"):
        send(page, "Hi")
    expect(page.locator(".figures")).to_contain_text("the context is full")
    expect(page.locator("pre")).to_be_visible()
    assert (
        page.evaluate("document.querySelector('main').scrollWidth") <= page.viewport_size["width"]
    )
    box, sender = page.get_by_label("Message"), button(page, "Send")
    expect(sender).to_be_in_viewport(ratio=1)
    edges = [each.bounding_box()["y"] + each.bounding_box()["height"] for each in (box, sender)]
    assert edges[0] == pytest.approx(edges[1], abs=1)
    if page.viewport_size["width"] > 400:
        expect(box).to_be_focused()


def test_the_key_is_asked_for_alone_and_a_wrong_one_is_named(context, url):
    (page := context.new_page()).goto(url)
    for key in "wröng→", "sesame":
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.get_by_label("System prompt")).to_be_hidden()
        page.keyboard.type(f"{key}\n")
        if key != "sesame":
            expect(page.get_by_text("wrong key")).to_be_in_viewport(ratio=1)
    expect(page).to_have_title("tiny")
    expect(page.locator("#problem")).to_be_hidden()


def test_a_routers_models_can_be_chosen(browser, tmp_path):
    with routing(tmp_path, "n = 4") as router, browser.new_page() as page:
        page.goto(router.url)
        page.get_by_label("API key").fill("first")
        press(page, "Use this key")
        page.get_by_label("Model").select_option("moe")
        send(page, "Hi")
        expect(page.locator(".figures")).to_contain_text("4 tokens")
        page.reload()
        expect(page.locator("#placement")).to_contain_text("100% on CPU")
        expect(page).to_have_title("moe")


def test_another_folder_in_place_of_the_page(tmp_path):
    for name in "index.html", ".secret":
        (tmp_path / name).write_text(name)
    with serving(load(), page_folder=tmp_path) as url, client_for(url) as http:
        assert http.get("/").text == "index.html" and http.get("/.secret").status_code == 404
