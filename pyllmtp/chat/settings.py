"""Turns a chat's options into the settings of its template, and the tools that it may call."""

from pyllmtp.chat.messages import Json, Tool
from pyllmtp.errors import InvalidOptionError
from pyllmtp.grammar.limits import checked_json
from pyllmtp.llama.chat import Template
from pyllmtp.notices import ReplyWarnings
from pyllmtp.options import ChatOptions

_EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"


def template_settings(
    last: Json, options: ChatOptions, template: Template, warnings: ReplyWarnings
) -> Json:
    """What native/shim/chat.cpp reads, besides the messages, the tools and the schema."""
    variables = checked_json(options["chat_template_kwargs"] or {}, "chat_template_kwargs")
    if not isinstance(variables.get("enable_thinking", True), bool):
        raise InvalidOptionError("enable_thinking must be true or false, without quotes.")
    can_continue = last["role"] == "assistant" and "tool_calls" not in last
    if (continues := options["continue_final_message"]) is None:
        continues = can_continue and options["add_generation_prompt"]
    if continues and not can_continue:
        raise InvalidOptionError(
            "continue_final_message needs a last message of the assistant's, with no tool calls."
        )
    choice: str | Json = options["tool_choice"]
    is_one_named = isinstance(choice, dict) and "allowed_tools" not in choice
    if isinstance(choice, dict):
        choice = "required" if is_one_named else _allowed(choice)[0]
    return {
        "tool_choice": choice,
        "parallel_tool_calls": options["parallel_tool_calls"] and not is_one_named,
        "continues": continues,
        "parses_reasoning": options["reasoning_format"] != "none",
        "add_generation_prompt": continues or options["add_generation_prompt"],
        "variables": _effort_variables(options["reasoning_effort"], template, warnings) | variables,
    }


def callable_tools(tools: list[Tool], choice: str | Json) -> list[Tool]:
    if choice == "required" and not tools:
        raise InvalidOptionError("tool_choice asks for a call, but there are no tools. Give some.")
    if isinstance(choice, str):
        return [] if choice == "none" else tools
    entries = _allowed(choice)[1] if "allowed_tools" in choice else [choice]
    names, known = {*map(_name_in, entries)}, [tool.name for tool in tools]
    if not names or not names <= {*known}:
        raise InvalidOptionError(
            'tool_choice must be like {"type": "function", "function": {"name": ...}}, with a name '
            f"from {known}."
        )
    return [tool for tool in tools if tool.name in names]


def _allowed(choice: Json) -> tuple[str, list[object]]:
    match choice["allowed_tools"]:
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            return mode, tools
    raise InvalidOptionError('allowed_tools must be like {"mode": "auto", "tools": [...]}.')


def _name_in(entry: object) -> str | None:
    match entry:
        case {"function": {"name": str(name)}}:
            return name
    return None


def _effort_variables(effort: str | None, template: Template, warnings: ReplyWarnings) -> Json:
    if effort == "none":  # some templates raise an error for this level
        level = {"reasoning_effort": effort} if effort in template.effort_levels else {}
        return {"enable_thinking": False} | level
    if effort is None:
        return {}
    if not template.uses_effort:
        warnings.add(
            "reasoning_effort is ignored, since the chat template has no levels of effort."
        )
    elif effort in template.rejected_efforts:
        levels = [level for level in reversed(template.effort_levels) if level != "none"]
        nearest = min(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))
        warnings.add(f"The chat template has no reasoning effort {effort!r}. Using {nearest!r}.")
        return {"reasoning_effort": nearest}
    return {"reasoning_effort": effort}
