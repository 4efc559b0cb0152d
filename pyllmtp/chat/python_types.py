"""A pydantic class as a schema, and a typed function as a tool."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from pyllmtp.errors import InvalidOptionError, UnsatisfiableError


@lru_cache(maxsize=64)  # a batch asks once for each row
def schema_of_class(kind: type) -> dict[str, Any]:
    return _schema_of(kind)


def function_as_tool(function: Callable[..., Any]) -> dict[str, Any]:
    """The docstring is the description, and a parameter's is that of its pydantic `Field`."""
    parameters = _schema_of(function)
    if parameters.get("type") == "array":
        raise InvalidOptionError(
            f"The tool {function.__name__} has parameters that go only by position. A model gives "
            "each by its name, so remove the / or the *args."
        )
    description = inspect.cleandoc(function.__doc__ or "")
    fields = {"name": function.__name__, "description": description, "parameters": parameters}
    return {"type": "function", "function": fields}


def instance_of(kind: type[BaseModel], text: str) -> BaseModel:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnsatisfiableError(
            f"The model wrote an answer that {kind.__name__} refuses: {first['msg']:.200} (at "
            f"#/{'/'.join(map(str, first['loc'])):.200}). Try again, or say the rule in the prompt."
        ) from error


def _schema_of(subject: Any) -> dict[str, Any]:
    if not (inspect.isroutine(subject) or inspect.isclass(subject)):
        raise InvalidOptionError(f"{subject!r:.60} is no plain function. Wrap it in a `def`.")
    try:
        return TypeAdapter(subject).json_schema()
    except Exception as error:  # annotations are evaluated here, and can raise anything
        reason = str(error).partition("\n")[0]
        raise InvalidOptionError(
            f"The types of {subject.__name__} give no JSON schema. Use types that JSON can hold. "
            f"{reason:.300}"
        ) from error
