"""Checks a finished value against all of its schema, of which a grammar expresses only part."""

import json
from functools import lru_cache
from typing import Any, NoReturn

import jsonschema_rs

from pyllmtp.errors import InvalidOptionError, UnsatisfiableError
from pyllmtp.grammar.shapes import Schema

_MAX_BACKTRACKING = 100_000  # steps of one pattern
_NEWER_FORMATS = {  # drafts 4 to 7 do not know these
    name: jsonschema_rs.validator_for({"format": name}, validate_formats=True).is_valid
    for name in ("duration", "uuid")
}


class SchemaCheck:
    def __init__(self, schema: Schema, what: str) -> None:
        """Raises if the schema is not valid."""
        self._what, self._validator = what, _validator(json.dumps(schema), what)

    def __call__(self, text: str) -> None:
        try:
            self._validator.validate(json.loads(text))
        except jsonschema_rs.ValidationError as error:
            place = "/".join(map(str, error.schema_path))
            raise UnsatisfiableError(
                f"The model wrote {self._what} that breaks its schema: {error.message:.200} (at "
                f"#/{place:.200}). A grammar cannot prevent that. Try again, say the rule in the "
                "prompt, or take it out of the schema."
            ) from None
        except (ValueError, RecursionError) as error:
            raise UnsatisfiableError(
                f"The model wrote {self._what} that is not whole JSON: {error}. If the request has "
                "stop_token_ids or stopping_criteria, leave them out. Otherwise try again."
            ) from None


@lru_cache(maxsize=1024)
def _validator(text: str, what: str) -> Any:
    """A schema that names no draft is read as the newest one under which it is valid."""
    errors = []
    for make in (
        jsonschema_rs.validator_for,
        jsonschema_rs.Draft7Validator,
        jsonschema_rs.Draft4Validator,
    ):
        try:
            return make(
                json.loads(text),
                formats=_NEWER_FORMATS,
                validate_formats=True,
                retriever=_never_fetch,
                pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=_MAX_BACKTRACKING),
            )
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            errors.append(error)
    reason = str(errors[0]).partition("\n")[0]
    place = "/".join(map(str, getattr(errors[0], "instance_path", ())))
    raise InvalidOptionError(
        f"The schema of {what} is not valid: {reason:.200} (at #/{place:.200}). Correct it there."
    )


def _never_fetch(address: str) -> NoReturn:
    raise ValueError(f"{address} is outside the schema")
