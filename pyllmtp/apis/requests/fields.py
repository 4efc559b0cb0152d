"""Every field of a body is honoured, refused with the reason, or ignored with a line in the log.

If ignoring it may change the answer, the reply says so too.
"""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, model_validator

from pyllmtp.errors import InvalidOptionError
from pyllmtp.notices import ReplyWarnings

Json = dict[str, Any]
Entry = TypeVar("Entry")
ListOf = Annotated[list[Entry], Field(fail_fast=True)]  # a million bad entries give one error


class Refusal(NamedTuple):
    reason: str
    is_neutral: Callable[[Any], object] = operator.not_  # such a value asks for nothing


class Fields(BaseModel):
    """A subclass declares the fields that it honours. Its context is a `ReplyWarnings`."""

    model_config = ConfigDict(extra="allow")
    ignored: ClassVar[Collection[str]] = ()
    unheeded: ClassVar[Collection[str]] = ()  # clients send these unasked, so none is refused
    refused: ClassVar[Mapping[str, Refusal]] = {}

    @model_validator(mode="after")
    def _check_other_fields(self, info: ValidationInfo) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None or (name in self.unheeded and not value):
                continue
            if (refusal := self.refused.get(name)) and not refusal.is_neutral(value):
                raise ValueError(f"{name} is not supported. {refusal.reason.rstrip('.')}")
            if refusal or name in self.ignored:
                if isinstance(info.context, ReplyWarnings):
                    line = f"Ignoring the field {name!r}, which does not change the answer."
                    info.context.notices.log(line)
            else:
                kind = "unsupported" if name in self.unheeded else "unknown"
                warn(info, f"Ignoring the {kind} field {name!r:.60}.")
        return self


def warn(info: ValidationInfo, line: str) -> None:
    if isinstance(info.context, ReplyWarnings):
        info.context.add(line)


def only_one(what: str, *given: Any) -> Any:
    """A request can give some things in several fields, and none of them may be dropped."""
    first, *others = [value for value in given if value is not None] or [None]
    if any(other != first for other in others):
        raise InvalidOptionError(f"The request gives two different {what}. Give only one.")
    return first


def as_other(block: Any, known_types: Collection[str]) -> Any:
    """A part of a type that we do not know goes to the engine whole, in the field `other`."""
    is_other = isinstance(block, dict) and "type" in block and block["type"] not in known_types
    return {"type": "other", "other": block | {"type": str(block["type"])}} if is_other else block
