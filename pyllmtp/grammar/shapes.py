"""A JSON schema as a list of alternative shapes, each with no `$ref`, `allOf` or `anyOf` left."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pyllmtp.errors import InvalidOptionError
from pyllmtp.grammar.formats import FORMATS
from pyllmtp.grammar.limits import MAX_NESTING
from pyllmtp.grammar.numbers import Bound

Schema = Any  # an object, true or false
Schemas = list[Schema]  # a value must fit all of them

TYPES = "object", "array", "string", "number", "integer", "boolean", "null"
_PYTHON_TYPES = dict, list, str, float, int, bool, type(None)
_IMPLIED_TYPES = {
    "object": {"properties", "additionalProperties", "patternProperties", "required"},
    "array": {"items", "prefixItems"},
    "string": {"pattern", "minLength", "maxLength"},
}
_OBJECT_KEYWORDS = "additionalProperties", "patternProperties", "propertyNames"
_MAX_SHAPES, _MAX_EXPANSIONS = 4096, 200_000


@dataclass
class Shape:
    """The plain keywords of several schemas, which all apply."""

    parts: list[dict[str, Any]]

    def values_of(self, keyword: str, kind: Any = object) -> list[Any]:
        given = [part[keyword] for part in self.parts if keyword in part]
        return [value for value in given if isinstance(value, kind)]

    @cached_property
    def types(self) -> list[str]:
        types, declared = set(TYPES), self.values_of("type")
        for given in declared:
            names = given if isinstance(given, list) else [given]
            for name in names:
                if name not in TYPES:
                    raise InvalidOptionError(
                        f"A schema has the type {name!r:.60}. Choose from {', '.join(TYPES)}."
                    )
            types &= {*names, "integer"} if "number" in names else {*names}
        if (constants := self._given_constants) is not None:
            types &= {_type_of(value) for value in constants}
        elif not declared:
            keywords = {keyword for part in self.parts for keyword in part}
            types = {name for name, signs in _IMPLIED_TYPES.items() if signs & keywords} or types
        return [name for name in TYPES if name in types]

    @property
    def constants(self) -> list[Any] | None:
        given = self._given_constants
        return given and [value for value in given if _type_of(value) in self.types]

    @cached_property
    def _given_constants(self) -> list[Any] | None:
        lists = [*self.values_of("enum", list), *([value] for value in self.values_of("const"))]
        if not lists:
            return None
        common = set.intersection(*({*map(_hashable, values)} for values in lists))
        return [value for value in lists[0] if _hashable(value) in common]

    def counts(self, noun: str) -> tuple[int, int | None]:
        """The bounds that minNOUN and maxNOUN set."""
        lows, highs = (self.values_of(f"{end}{noun}", int | float) for end in ("min", "max"))
        return int(max([0, *lows])), int(min(highs)) if highs else None

    def bound(self, keyword: str) -> Bound | None:
        """The tightest "minimum" or "maximum", exclusive or not."""
        sign, bounds = 1 if keyword == "minimum" else -1, []
        for part in self.parts:
            exclusive = part.get(f"exclusive{keyword.title()}")  # in draft 4, true or false
            for value, is_exclusive in (part.get(keyword), exclusive is True), (exclusive, True):
                if type(value) in (int, float):
                    bounds.append(Bound(Decimal(str(value)), is_exclusive))
        return max(bounds, key=lambda b: (sign * b.value, b.is_exclusive), default=None)

    @property
    def pattern(self) -> str | None:
        formats = [FORMATS[name] for name in self.values_of("format", str) if name in FORMATS]
        return next(iter([*self.values_of("pattern", str), *formats]), None)

    @cached_property
    def required(self) -> list[str]:
        names = (name for names in self.values_of("required", list) for name in names)
        return list(dict.fromkeys(map(str, names)))

    @cached_property
    def properties(self) -> dict[str, Schemas]:
        declared = (name for names in self.values_of("properties", dict) for name in names)
        return {name: self._property(name) for name in [*declared, *self.required]}

    @property
    def pattern_properties(self) -> dict[str, Schemas]:
        given = self.values_of("patternProperties", dict)
        return {pattern: [schema] for patterns in given for pattern, schema in patterns.items()}

    def items(self) -> tuple[list[Schemas], Schemas]:
        """The schemas of an array's first items, and of the rest."""
        pairs = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (part.get("prefixItems") or [], part.get("items", True))
            for part in self.parts
        ]
        if not all(isinstance(firsts, list) for firsts, _ in pairs):
            raise InvalidOptionError("A schema's prefixItems must be a list of schemas.")
        length = max((len(firsts) for firsts, _ in pairs), default=0)
        firsts = [[f[i] if i < len(f) else rest for f, rest in pairs] for i in range(length)]
        return firsts, [rest for _, rest in pairs if rest is not True]

    def _property(self, name: str) -> Schemas:
        schemas = []
        for part in self.parts:
            if isinstance(declared := part.get("properties"), dict) and name in declared:
                schemas.append(declared[name])
            elif "additionalProperties" in part and "patternProperties" not in part:
                schemas.append(part["additionalProperties"])
        return schemas


class Document:
    """A root schema, within which references are resolved."""

    def __init__(self, root: Schema) -> None:
        self.root, self._n_expansions = root, 0
        self._shapes: dict[frozenset[int], tuple[Schemas, list[Shape]]] = {}

    def shapes(self, schemas: Schemas) -> list[Shape]:
        """The same schemas give the same list. It is empty if no value can fit."""
        if (key := frozenset(map(id, schemas))) not in self._shapes:
            shapes = [Shape(parts) for parts in self._all_of(schemas, ())]
            # The entry keeps the schemas alive, so that no other gets their ids.
            self._shapes[key] = schemas, _merged([shape for shape in shapes if shape.types])
        return self._shapes[key][1]

    def _all_of(self, schemas: Schemas, path: tuple[int, ...]) -> list[list[dict[str, Any]]]:
        return _combinations(self._expanded(schema, path) for schema in schemas)

    def _expanded(self, schema: Schema, path: tuple[int, ...]) -> list[list[dict[str, Any]]]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if not isinstance(schema, dict):
            raise InvalidOptionError(f"A schema must be an object, not {schema!r:.60}.")
        self._n_expansions += 1
        if id(schema) in path or len(path) > MAX_NESTING or self._n_expansions > _MAX_EXPANSIONS:
            raise InvalidOptionError(
                "A schema's $ref, allOf or anyOf lead in a circle, or too deep. Flatten them."
            )
        path = (*path, id(schema))
        choices = [[[schema]], self._all_of(_listed(schema, "allOf"), path)]
        if "$ref" in schema:
            choices.append(self._expanded(self._resolved(schema["$ref"]), path))
        for keyword in "anyOf", "oneOf":
            if branches := _listed(schema, keyword):
                choices.append([parts for b in branches for parts in self._expanded(b, path)])
        return _combinations(choices)

    def _resolved(self, reference: object) -> Schema:
        target = self.root
        try:
            if not isinstance(reference, str) or not re.match("#(/|$)", reference):
                raise KeyError(reference)
            for step in unquote(reference).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]
        except (LookupError, TypeError, ValueError):
            raise InvalidOptionError(
                f"The $ref {reference!r:.80} leads nowhere. It must point within its own schema, "
                "like #/$defs/name."
            ) from None
        return target


def _listed(schema: dict[str, Any], keyword: str) -> Schemas:
    if not isinstance(schemas := schema.get(keyword, []), list):
        raise InvalidOptionError(f"A schema's {keyword} must be a list of schemas.")
    return schemas


def _combinations(
    choices: Iterable[list[list[dict[str, Any]]]],
) -> list[list[dict[str, Any]]]:
    combined: list[list[dict[str, Any]]] = [[]]
    for choice in choices:
        if len(combined) * len(choice) > _MAX_SHAPES:
            raise InvalidOptionError(f"A schema has over {_MAX_SHAPES} alternatives. Simplify it.")
        combined = [before + parts for before in combined for parts in choice]
    return combined


def _merged(shapes: list[Shape]) -> list[Shape]:
    """Join objects that differ in one property only, such as the operators of an expression tree.

    Otherwise the grammar would follow each of them through every level of a nested value.
    """
    merged: list[Shape] = []
    for shape in shapes:
        if merged and (both := _joined(merged[-1], shape)):
            merged[-1] = both
        else:
            merged.append(shape)
    return merged


def _joined(a: Shape, b: Shape) -> Shape | None:
    def outline(shape: Shape) -> object:
        others = [shape.values_of(keyword) for keyword in _OBJECT_KEYWORDS]
        return shape.types, shape.constants, [*shape.properties], {*shape.required}, others

    if a.types != ["object"] or a.constants or outline(a) != outline(b):
        return None
    differing = [name for name, schemas in a.properties.items() if schemas != b.properties[name]]
    if len(differing) != 1:
        return None
    name = differing[0]
    properties: Schema = {other: {"allOf": schemas} for other, schemas in a.properties.items()}
    properties |= {other: s[0] for other, s in a.properties.items() if len(s) == 1}
    properties[name] = {"anyOf": [{"allOf": shape.properties[name]} for shape in (a, b)]}
    others = {
        keyword: values[0] for keyword in _OBJECT_KEYWORDS if (values := a.values_of(keyword))
    }
    return Shape([{"type": "object", "properties": properties, "required": a.required} | others])


def _type_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return next(n for n, kind in zip(TYPES, _PYTHON_TYPES, strict=True) if type(value) is kind)


def _hashable(value: Any) -> object:
    """Equal where JSON's values are: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    return (*map(_hashable, value),) if isinstance(value, list) else (type(value) is bool, value)
