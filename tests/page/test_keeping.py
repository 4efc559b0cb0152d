"""Nothing typed or received is lost by a reload, a failed request or a second tab."""

import json

from playwright.sync_api import expect

from tests.chat.scripted import scripted
from tests.makers import synthetic
from tests.makers.projector import bitmap
from tests.page.conftest import attach, button, held_after, press, send, set_up
from tests.server.running import launched


def answered(page, engine, question, answer):
    with scripted(engine, f"</think>\n\n{answer}"):
        send(page, question)
    expect(page.locator(".content").last).to_have_text(answer)


def test_a_reload_keeps_a_partial_answer_unsent_text_and_a_large_image(page, engine):
    with scripted(engine, "Hm.\n</think>\n\nOne two " + "more " * 200), held_after(engine, 6):
        send(page, "Count", waits=False)
        expect(page.locator(".content")).to_contain_text("One two")
        page.get_by_label("Message").fill("Unsent")
        attach(page, bitmap(1, 1600, 1200))  # more than sessionStorage holds
        page.reload()
    expect(page.locator(".user")).to_have_text("Count")
    expect(page.locator(".content")).to_contain_text("One two")
    expect(page.locator(".figures")).to_contain_text("interrupted")
    page.locator("summary").click()
    expect(page.locator("details")).to_contain_text("Hm.")
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 1600)


def test_a_refused_question_returns_to_the_box(page, engine):
    attach(page, bitmap(1))
    send(page, "word " * 700)
    expect(page.get_by_role("alert")).to_contain_text("Shorten it")
    expect(page.get_by_label("Message")).to_have_value("word " * 700)
    press(page, "New chat")
    expect(page.locator("#problem")).to_be_hidden()
    press(page, "Remove this image")
    answered(page, engine, "Hi", "Hello")
    assert len(page.bodies()[-1]["messages"]) == 1


def test_a_server_that_dies_costs_no_answer(context):
    flags = synthetic("tiny-tags"), "-c", 65536, "-dev", "none", "--port", 0, "--ignore-eos"
    with launched(*flags, "--reasoning", "off") as server:
        (page := context.new_page()).goto(server.url)
        send(page, "First", waits=False)
        expect(page.locator(".content")).not_to_be_empty()
        expect(page.locator(".figures")).to_contain_text("tokens/s")
    for act in lambda: None, lambda: press(page, "Retry"), lambda: send(page, "Second"):
        act()
        expect(page.get_by_role("alert")).to_contain_text("Can't reach the server")
        expect(page.locator(".figures")).to_contain_text("interrupted")
        expect(page.locator(".content")).not_to_be_empty()
        expect(page.locator("article")).to_have_count(2)
    expect(page.get_by_label("Message")).to_have_value("Second")


def test_a_second_tab_changes_nothing_in_the_first(page, context, url, engine):
    (second := context.new_page()).goto(url)
    set_up(page, system="Be brief.")
    answered(page, engine, "Mine", "Yes")
    set_up(second, temperature="0.1")
    answered(second, engine, "Theirs", "No")
    page.reload()
    expect(page.locator(".user")).to_have_text("Mine")
    (third := context.new_page()).goto(url)
    for tab, temperature in (page, ""), (third, "0.1"):
        expect(tab).to_have_title("tiny")
        expect(tab.get_by_label("System prompt")).to_have_value("Be brief.")
        expect(tab.get_by_label("Temperature")).to_have_value(temperature)


def test_messages_are_edited_and_deleted_and_that_can_be_undone(page, engine):
    answered(page, engine, "One", "Old")
    button(page, "Edit").first.click()
    page.get_by_label("Text to edit").fill("Two")
    page.reload()
    with scripted(engine, "</think>\n\nNew"):
        press(page, "Save")
        expect(button(page, "Other answer")).to_be_visible()
    assert page.bodies()[-1]["messages"][0]["content"][0]["text"] == "Two"
    expect(page.locator(".content")).to_have_text("New")
    press(page, "Other answer")
    expect(page.locator(".content")).to_have_text("Old")
    press(page, "Edit")
    page.get_by_label("Text to edit").fill("*Mine*")
    press(page, "Save")
    for name, n_left in ("Delete", 1), ("New chat", 0):
        press(page, name)
        expect(page.locator("article")).to_have_count(n_left)
        press(page, "Undo")
        expect(page.locator(".content em")).to_have_text("Mine")


def test_a_conversation_that_6215b2a_saved_opens(page):
    section = {"text": "Fine", "runs": [{"end": 4, "source": "head"}]}
    answer = {"role": "assistant", "reasoning": section, "content": section, "ending": "stop"}
    question = {"role": "user", "text": "Well?", "images": ["data:image/bmp;base64,Qk0="]}
    saved = json.dumps([question, answer | {"bySource": {"head": 1}, "depths": [1]}])
    page.add_init_script(f"sessionStorage.setItem('pyllmtp-conversation-1', {saved!r})")
    page.reload()
    expect(page.locator(".content mark")).to_have_text("Fine")
    expect(page.locator(".user img")).to_have_count(1)
