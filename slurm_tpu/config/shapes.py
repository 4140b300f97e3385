"""The forms a value can take. Each reads a YAML node, and describes itself as JSON Schema."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

from msgspec import Struct, field
from msgspec.structs import fields

from slurm_tpu.config.document import Node
from slurm_tpu.config.problems import Invalid, ProblemList, closest, key_path

T = TypeVar("T")
Schema = dict[str, Any]


class Position(Struct, frozen=True):
    """Where a value was written."""

    report: ProblemList
    line: int
    path: str

    def child(self, key: str, line: int) -> "Position":
        return Position(self.report, line, key_path(self.path, key))

    def refuse(self, cause: str, fix: str = "") -> None:
        self.report.add(self.line, self.path, cause, fix)


class Section:
    """One mapping's valid values. It remembers where each key stood, to refuse it later."""

    def __init__(self, place: Position) -> None:
        self.place = place
        self.values: dict[str, Any] = {}
        self.places: dict[str, Position] = {}  # of invalid values too

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def pick(self, *keys: str) -> dict[str, Any]:
        """The values of the keys that are set, so that the model's defaults serve for the rest."""
        return {key: self.values[key] for key in keys if key in self.values}

    def written(self, key: str) -> bool:
        """Whether the key was written. An invalid value counts, so it is not also missing."""
        return key in self.places

    def section(self, key: str) -> "Section":
        """A nested mapping, empty if it was not given."""
        found: Section = self.values.get(key) or Section(self._place_of(key))
        return found

    def refuse(self, key: str, cause: str, fix: str = "") -> None:
        self._place_of(key).refuse(cause, fix)

    def resolve(self, key: str, resolver: Callable[..., T], *context: Any) -> T | None:
        """The resolver's result for this key's value, or None if it is unset or invalid."""
        if key not in self.values:
            return None
        try:
            return resolver(self.values[key], *context)
        except Invalid as error:
            self.refuse(key, error.cause, error.fix)
            return None

    def _place_of(self, key: str) -> Position:
        return self.places.get(key) or self.place.child(key, self.place.line)


class Shape(Protocol):
    def read(self, node: Node, place: Position) -> Any:
        """The value. Raises Invalid for the node itself, and reports faults further in."""

    def schema(self) -> Schema: ...


def read(shape: Shape, node: Node, place: Position) -> Any:
    """The node's value, or None after reporting why it is invalid."""
    try:
        return shape.read(node, place)
    except Invalid as error:
        place.refuse(error.cause, error.fix)
        return None


class Scalar(Struct, frozen=True):
    parse: Callable[[str], Any]
    json: Schema = field(default_factory=lambda: {"type": "string"})
    verbatim: bool = False  # spaces and emptiness are part of the value

    def read(self, node: Node, place: Position) -> Any:
        if isinstance(node.value, list | dict):
            raise Invalid(f"expected one value, found {_kind(node)}")
        if node.value is None:
            raise Invalid("YAML reads this as null", "put it in quotes")
        return self.parse(node.value if self.verbatim else node.value.strip())

    def schema(self) -> Schema:
        return self.json


class ListOf(Struct, frozen=True):
    item: Shape
    split: Callable[[str], list[str]] = lambda text: [text]  # reads text given in place of a list
    named_by: str = ""  # a mapping may stand for the list: its keys are this key of the items
    may_be_empty: bool = True

    def read(self, node: Node, place: Position) -> tuple[Any, ...]:
        verbatim = isinstance(self.item, Scalar) and self.item.verbatim
        items = [
            (path, item) for path, item in self._items(node, place) if verbatim or not item.unset
        ]
        if not items and not self.may_be_empty:
            raise Invalid("the list is empty", "add an item")
        values = (
            read(self.item, item, Position(place.report, item.line, path)) for path, item in items
        )
        return tuple(value for value in values if value is not None)

    def _items(self, node: Node, place: Position) -> list[tuple[str, Node]]:
        if isinstance(node.value, dict):
            if not self.named_by or self.named_by in node.value:
                raise Invalid("expected a list, found a mapping", "begin each item with '- '")
            return [
                (key_path(place.path, name), self._named(name, item, place))
                for name, item in node.value.items()
            ]
        if isinstance(node.value, str):
            return [(place.path, Node(node.line, part)) for part in self.split(node.value)]
        return [(f"{place.path}[{index}]", item) for index, item in enumerate(node.value or ())]

    def _named(self, name: str, item: Node, place: Position) -> Node:
        if not isinstance(item.value, dict):
            return Node(item.line, {self.named_by: Node(item.line, name)}) if item.unset else item
        inner = item.value.get(self.named_by)
        if inner and not inner.unset and inner.value != name:
            inside = place.child(name, item.line).child(self.named_by, inner.line)
            inside.refuse("differs from the key that it stands under", "remove it")
        return Node(item.line, item.value | {self.named_by: Node(item.line, name)})

    def schema(self) -> Schema:
        item = self.item.schema()
        if not self.named_by:
            return {"type": ["array", "string"], "items": item}
        required = [key for key in item["required"] if key != self.named_by]
        unnamed = item | {"required": required}
        return {"type": ["array", "object"], "items": item, "additionalProperties": unnamed}


class MapOf(Struct, frozen=True):
    """A mapping whose keys are the user's own."""

    key: Callable[[str], str]
    item: Shape

    def read(self, node: Node, place: Position) -> Section:
        section = Section(place)
        keeps_empty = isinstance(self.item, Scalar) and self.item.verbatim
        for name, item in _entries(node).items():
            if item.value is None or (item.unset and not keeps_empty):
                continue
            inside = place.child(name, item.line)
            key = read(Scalar(self.key), Node(item.line, name), inside)
            if key is not None:
                _store(section, key, read(self.item, item, inside), inside)
        return section

    def schema(self) -> Schema:
        return {"type": "object", "additionalProperties": _or_unset(self.item.schema())}


class Key(Struct, frozen=True):
    shape: Shape
    help: str
    required: bool = False
    also: tuple[str, ...] = ()  # other spellings


class KeyedMapping(Struct, frozen=True):
    """A mapping whose keys are ours."""

    keys: Mapping[str, Key]
    model: type[Struct] | None = None  # holds the defaults
    shorthand: Callable[[str], dict[str, str]] | None = None  # reads text given in its place
    holds_anchors: bool = False

    def read(self, node: Node, place: Position) -> Section:
        if isinstance(node.value, str) and self.shorthand:
            parts = self.shorthand(node.value.strip())
            node = Node(node.line, {key: Node(node.line, text) for key, text in parts.items()})
        section = Section(place)
        spellings = self.spellings()
        for spelling, item in _entries(node).items():
            inside = place.child(spelling, item.line)
            name = spellings.get(spelling)
            if name is None:
                self._unknown(spelling, item, inside, spellings, section)
            elif not item.unset:
                _store(section, name, read(self.keys[name].shape, item, inside), inside)
        for name, key in self.keys.items():
            if key.required and not section.written(name):
                section.refuse(
                    name, "is required", f"set it to {key.help[0].lower()}{key.help[1:]}"
                )
        return section

    def spellings(self) -> dict[str, str]:
        return {also: name for name, key in self.keys.items() for also in (name, *key.also)}

    def _unknown(
        self, spelling: str, item: Node, place: Position, known: dict[str, str], section: Section
    ) -> None:
        if self.holds_anchors and spelling.startswith(("x-", "$schema")):
            return
        meant = closest(spelling, known)
        if meant:
            section.places.setdefault(known[meant], place)  # so that it is not also missing
            place.refuse("unknown key", f"did you mean {meant}?")
        elif not (self.holds_anchors and item.reused):
            listing = f"the keys here are {', '.join(self.keys)}"
            listed = any(problem.fix == listing for problem in place.report.problems)
            place.refuse("unknown key", "" if listed else listing)

    def schema(self) -> Schema:
        properties = {}
        for name, key in self.keys.items():
            shape = key.shape.schema() if key.required else _or_unset(key.shape.schema())
            properties[name] = {"description": key.help, **self._default(name), **shape}
            for also in key.also:
                properties[also] = {"description": f"Another spelling of {name}", **shape}
        schema: Schema = {
            "type": ["object", "string", "integer"] if self.shorthand else "object",
            "properties": properties,
            "required": [name for name, key in self.keys.items() if key.required and not key.also],
            "additionalProperties": False,
        }
        return (
            schema | {"patternProperties": {"^(x-|[$]schema)": {}}}
            if self.holds_anchors
            else schema
        )

    def _default(self, name: str) -> Schema:
        defaults = {each.name: each.default for each in fields(self.model)} if self.model else {}
        default = defaults.get(name)
        if not isinstance(default, int | str) or default == "":
            return {}
        # A number that could not be written stands for unset.
        least = self.keys[name].shape.schema().get("minimum", 0)
        return {} if isinstance(default, int) and default < least else {"default": default}


def _store(section: Section, name: str, value: Any, place: Position) -> None:
    """Record a key's value. Two spellings of one key are refused only if they disagree."""
    if value is not None and name in section.values and section.values[name] != value:
        earlier = section.places[name]
        place.refuse(f"contradicts {earlier.path} on line {earlier.line}", "keep one")
        return
    section.places[name] = place
    if value is not None:
        section.values[name] = value


def _entries(node: Node) -> dict[str, Node]:
    if isinstance(node.value, dict):
        return node.value
    if node.value == []:
        return {}
    raise Invalid(f"expected a mapping, found {_kind(node)}", "write it as 'key: value' lines")


def _kind(node: Node) -> str:
    if isinstance(node.value, list):
        return "a list"
    return "a mapping" if isinstance(node.value, dict) else "text"


def _or_unset(schema: Schema) -> Schema:
    if "enum" in schema:
        return schema | {"enum": [*schema["enum"], "", None]}
    types = schema["type"]
    return schema | {"type": [*([types] if isinstance(types, str) else types), "null"]}
