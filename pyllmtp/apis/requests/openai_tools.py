"""OpenAI's kinds of tool. The model sees each as a function, and replies name it as given."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import AliasChoices, Field, ValidationInfo, model_validator

from pyllmtp.apis.requests.fields import Fields, Json, ListOf, warn
from pyllmtp.chat.messages import SCHEMA_FIELDS
from pyllmtp.errors import InvalidOptionError

# The client runs these, but only OpenAI's models know their arguments.
BUILT_IN = "local_shell", "shell", "apply_patch", "computer", "computer_use_preview"


class Tool(Fields):
    ignored = "allowed_callers", "async", "defer_loading", "output_schema"
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Json | None = Field(None, validation_alias=AliasChoices(*SCHEMA_FIELDS))
    strict: bool | None = None
    format: Json | None = None  # of a custom tool's text
    tools: "ListOf[Tool] | None" = None  # of a namespace
    execution: str | None = None  # who runs a tool search

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, tool: Any, info: ValidationInfo) -> Any:
        """Chat completions nest a tool's fields under its type, and Responses do not."""
        if not isinstance(tool, dict) or not isinstance(kind := tool.get("type", "function"), str):
            return tool
        if kind in BUILT_IN:
            raise ValueError(f"the built-in tool {kind} is not supported. Define it as a function")
        is_clients_search = kind == "tool_search" and tool.get("execution") == "client"
        if kind not in ("function", "custom", "namespace") and not is_clients_search:
            warn(info, f"Ignoring the tool {kind!r:.60}, which only its provider can run.")
            return {"type": "hosted"}
        if isinstance(nested := tool.get(kind), dict):
            tool = {key: value for key, value in tool.items() if key != kind} | nested
        if isinstance(form := tool.get("format"), dict) and form.get("type") == "grammar":
            warn(info, "A custom tool's grammar is shown to the model. Only a regex is enforced.")
        return tool


class ToolName(NamedTuple):
    kind: str
    name: str
    namespace: str | None = None


class ToolSet:
    def __init__(self, tools: Iterable[Tool], from_history: Iterable[Tool] = ()) -> None:
        """One from the history replaces an earlier one of its name."""
        self._functions: dict[str, Json] = {}
        self._names: dict[str, ToolName] = {}
        self._add(tools, may_replace=False)
        self._add(from_history, may_replace=True)

    @property
    def functions(self) -> list[Json]:
        return [{"function": function} for function in self._functions.values()]

    def _add(self, tools: Iterable[Tool], may_replace: bool, group: Tool | None = None) -> None:
        for tool in tools:
            if tool.type == "namespace":
                self._add(tool.tools or (), may_replace, tool)
            elif tool.type != "hosted":
                name = tool.name or (tool.type if tool.type == "tool_search" else "")
                own = ToolName(tool.type, name, group.name if group else None)
                self._names[flat := flat_name(own.name, own.namespace)] = own
                function = {"name": flat} | _function(tool, group)
                if self._functions.get(flat, function) != function and not may_replace:
                    raise InvalidOptionError(f"Two tools are named {flat!r:.60}. Rename one.")
                self._functions[flat] = function
                group = group and group.model_copy(update={"description": None})  # once is enough

    def name_of(self, flat: str) -> ToolName:
        return self._names.get(flat, ToolName("function", flat))

    def choice(self, given: str | Json | None) -> str | Json | None:
        """`tool_choice` as the engine takes it."""
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return _named(given)
        allowed = given.get("allowed_tools", given)
        if not isinstance(allowed, dict) or not isinstance(tools := allowed.get("tools"), list):
            raise InvalidOptionError("allowed_tools needs a mode and a list of tools.")
        ours = [t for t in tools if isinstance(t, dict) and t.get("type") in ("function", "custom")]
        return {"allowed_tools": {"mode": allowed.get("mode"), "tools": [*map(_named, ours)]}}


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


def _named(choice: Json) -> Json:
    kind = choice.get("type", "function")
    if kind not in ("function", "custom"):
        raise InvalidOptionError(f"tool_choice can force a function, but not {kind!r:.60}.")
    named = choice[kind] if isinstance(choice.get(kind), dict) else choice
    return {
        "function": {"name": flat_name(str(named.get("name")), str(named.get("namespace") or ""))}
    }


def _function(tool: Tool, group: Tool | None) -> Json:
    lines, parameters = [group.description if group else None, tool.description], tool.parameters
    if tool.type == "custom":
        text: Json = {"type": "string"}
        grammar = (tool.format or {}).get("grammar", tool.format)
        if isinstance(grammar, dict) and grammar.get("syntax") == "regex":
            text["pattern"] = f"^(?:{grammar.get('definition')})$"
        elif isinstance(grammar, dict) and "definition" in grammar:
            lines.append(f"The input must fit this grammar:\n{grammar['definition']}")
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        parameters["additionalProperties"] = False
    description = "\n\n".join(filter(None, lines))
    return {"description": description, "parameters": parameters, "strict": tool.strict}
