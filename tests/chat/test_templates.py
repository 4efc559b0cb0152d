"""Templates by text, file or name, and the settings that reach them."""

import json

import pytest

from pyllmtp import InvalidOptionError
from tests.conftest import load, user

LOOP = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
LEVELS = (
    "{% set effort = reasoning_effort | default('high') %}"
    "{% if effort not in ['low', 'high'] %}{{ raise_exception('No such effort') }}{% endif %}"
    "Effort {{ effort }}. Thinking {{ enable_thinking }}." + LOOP
)


def test_a_built_in_name():
    with load(chat_template="llama3") as engine:
        prompt = engine.apply_template([user("Hello")]).text
        begun = engine.apply_template([user("Hello"), {"role": "assistant", "content": "Hi"}])
        answer = engine.chat([user("Hello")], json_schema={"enum": ["yes"]})
    assert "<|start_header_id|>user<|end_header_id|>\n\nHello<|eot_id|>" in prompt
    assert (begun.text, answer.text) == (prompt + "Hi", '"yes"')


@pytest.mark.parametrize("kind", [str, lambda path: path])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file(tmp_path, kind, encoding):
    (file := tmp_path / "é.jinja").write_text(LOOP, encoding)
    with load(chat_template=kind(file)) as engine:
        assert engine.apply_template([user("a")]).text == "[a]"


def test_a_template_that_shows_no_message_is_refused_at_load(tmp_path):
    (empty := tmp_path / "empty.jinja").touch()
    for template in empty, "{{ bos_token }}Hello":
        with pytest.raises(InvalidOptionError, match="does not render"):
            load(chat_template=template)
    with pytest.raises(InvalidOptionError, match=r"not Jinja text, a file, or the name.*llama3"):
        load(chat_template="qwen.jinja")


def test_an_effort_reaches_the_template_or_its_nearest_level_does(tiny, caplog):
    with load(chat_template=LEVELS) as engine:
        for effort, shown in [
            ("low", "Effort low. Thinking True"),
            ("minimal", "Effort low"),
            ("max", "Effort high"),
            ("none", "Thinking False"),
        ]:
            assert shown in engine.apply_template([user("a")], reasoning_effort=effort).text
    for _ in range(2):
        tiny.apply_template([user("a")], reasoning_effort="low")
    assert "no reasoning effort 'max'" in caplog.text and caplog.text.count("has no levels") == 1


def test_the_generation_prompt_can_be_left_out(tiny):
    history = [user("a"), {"role": "assistant", "content": "b"}]
    assert tiny.apply_template(history, add_generation_prompt=False).text.endswith("b<|im_end|>\n")
    new_turn = tiny.apply_template(history, continue_final_message=False).text
    assert new_turn.endswith("b<|im_end|>\n<|im_start|>assistant\n<think>\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [(LOOP.removesuffix("{% endfor %}"), "Unexpected"), (LOOP.replace("}}", "}"), "m.content")],
)
def test_a_syntax_error_gives_the_parsers_reason(text, cause):
    with pytest.raises(InvalidOptionError, match=f"(?s)does not parse.*{cause}"):
        load(chat_template=text)


def test_a_template_in_hugging_faces_json_file(tmp_path):
    (file := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": LOOP}))
    with load(chat_template=file) as engine:
        assert engine.chat_template == LOOP
    with pytest.raises(InvalidOptionError, match="no single template"):
        load(chat_template=json.dumps({"template": LOOP}))
