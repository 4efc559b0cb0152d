"""Rewrites schemas and patterns as people write them, so that grammar and validator agree.

What has no clear meaning is left as it is, for the validator to refuse.
"""

import re
from typing import Any

Schema = Any

_ANNOTATIONS = {
    *"title description $comment default examples deprecated readOnly writeOnly".split()
}
_WITH_SCHEMAS = {  # one, or a list of them
    *"""additionalItems additionalProperties allOf anyOf contains else if items not oneOf
    prefixItems propertyNames then unevaluatedItems unevaluatedProperties""".split()
}
_WITH_NAMED_SCHEMAS = {*"$defs definitions dependencies dependentSchemas properties".split()}

_SURROGATES = r"u[dD][89abAB]..\\u[dD][c-fC-F]..|u[dD][89a-fA-F].."
_ESCAPE = r"\\(?:u\{\w+\}|" + _SURROGATES + r"|0\d*|[pP]\{[\w=]*\}|c[A-Za-z]|k<\w+>|.)"
_CLASS = r"\[\^\](?![^[]*\])|\[\^?+\]?+(?:\\.|[^\]\\])*+\]?"
_GROUP = r"\(\?P?<\w+>|\(\?P=\w+\)|\((?!\?)"
_SPECIAL = re.compile(rf"{_ESCAPE}|{_CLASS}|{_GROUP}|\{{\d*,\d*\}}|\{{\d+\}}|[{{}}\]]", re.DOTALL)
_IN_CLASS = re.compile(rf"(?<=\\[dDsSwW])-|-(?=\\[dDsSwW])|(?<=-)-|{_ESCAPE}|[\[\]&~|]", re.DOTALL)
_OUTSIDE_A_CLASS = {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]"}


def standard_schema(schema: Schema) -> Schema:
    """Without annotations and keywords that are null, and with draft 3's `required` moved."""
    if isinstance(schema, list):
        return [*map(standard_schema, schema)]
    if not isinstance(schema, dict):
        return schema
    standard = {
        keyword: _standard_value(keyword, value)
        for keyword, value in schema.items()
        if keyword not in _ANNOTATIONS and (value is not None or keyword == "const")
    }
    if isinstance(standard.get("required"), bool):  # it is about the object that holds this one
        del standard["required"]
    if isinstance(required := standard.get("required", []), list):
        members = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        marked = (
            n for n, s in members.items() if isinstance(s, dict) and s.get("required") is True
        )
        if (required := [*required, *marked]) and all(isinstance(name, str) for name in required):
            standard["required"] = [*dict.fromkeys(required)]
    return standard


def standard_pattern(pattern: str) -> str:
    """A pattern in JavaScript's or Python's dialect, in the syntax that Python and Rust share."""
    groups: dict[str | int, int] = {}

    def standard(found: re.Match[str]) -> str:
        text = found[0]
        if text in _OUTSIDE_A_CLASS:
            return _OUTSIDE_A_CLASS[text]
        if text[0] == "[" and not text.endswith("]"):
            return text
        if text[0] == "[":
            opening = "[^" if text[1] == "^" else "["
            inside = _IN_CLASS.sub(_in_class, text[len(opening) : -1])
            return opening + inside + "]"
        name = re.sub(r"^\(\?P?[<=]|^\\k<", "", text[:-1])
        if text.startswith((r"\k<", "(?P=")):
            return rf"(?:\{groups[name]})" if name in groups else text
        if text[0] == "(":  # the validator takes references only by number
            groups[name or len(groups)] = len(groups) + 1
            return "("
        return text.replace("{,", "{0,") if text[0] == "{" and text[1:] else _literal(text)

    return _SPECIAL.sub(standard, pattern)


def _standard_value(keyword: str, value: Any) -> Any:
    if keyword == "pattern" and isinstance(value, str):
        return standard_pattern(value)
    if keyword == "patternProperties" and isinstance(value, dict):
        return {standard_pattern(name): standard_schema(item) for name, item in value.items()}
    if keyword in _WITH_NAMED_SCHEMAS and isinstance(value, dict):
        return {name: standard_schema(item) for name, item in value.items()}
    return standard_schema(value) if keyword in _WITH_SCHEMAS else value


def _in_class(found: re.Match[str]) -> str:
    return _literal("\b" if found[0] == r"\b" else found[0])


def _literal(text: str) -> str:
    """A character or an escape. One that stands for a set or an anchor stays as it is."""
    if re.fullmatch(r"\\u\{(10|0?[\da-fA-F])?[\da-fA-F]{1,4}\}", text):
        code = int(text[3:-1], 16)
    elif re.fullmatch(r"\\u[dD][89abAB][\da-fA-F]{2}\\u[dD][c-fC-F][\da-fA-F]{2}", text):
        code = ord(bytes.fromhex(text.replace(r"\u", "")).decode("utf-16-be"))
    elif re.fullmatch(r"\\u[dD][89a-fA-F][\da-fA-F]{2}", text):
        code = 0xD7FF  # no text has half a character, and none has this unassigned one beside them
    elif re.fullmatch(r"\\0[0-7]{0,2}", text):
        code = int(text[1:], 8)
    elif text.startswith(r"\c") and text[2:]:
        code = ord(text[2]) % 32
    elif re.fullmatch(r"\\?[\W_]|\\[^\x00-\x7f]", text):
        code = ord(text[-1])
    else:
        return text
    return rf"\x{code:02X}" if code < 128 else chr(code)
