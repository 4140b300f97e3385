"""The shapes that a value can have. Each reads a YAML node, and describes itself in JSON Schema."""

import re
import shlex
from collections.abc import Callable, Mapping
from enum import Enum
from posixpath import normpath
from typing import Any, Protocol, TypeVar

from msgspec import Struct, field
from msgspec.structs import fields

from slurm_tpu.config.document import (
    Invalid,
    Node,
    ProblemList,
    closest,
    did_you_mean,
    key_path,
    quoted,
)

T = TypeVar("T")
_Model = TypeVar("_Model", bound=Struct)
Schema = dict[str, Any]
YEAR = 365 * 86400

_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_ANY_SCALAR = {"type": ["string", "number", "boolean"]}


class Position(Struct, frozen=True):
    """The line and key path at which a value was written."""

    report: ProblemList
    line: int
    path: str

    def child(self, key: str, line: int) -> "Position":
        return Position(self.report, line, key_path(self.path, key))

    def refuse(self, cause: str, fix: str = "") -> None:
        self.report.add(self.line, self.path, cause, fix)


class Section:
    """The valid values of one mapping, and the position of each key, for later errors."""

    def __init__(self, place: Position) -> None:
        self.place = place
        self.values: dict[str, Any] = {}
        self.places: dict[str, Position] = {}  # also of the keys whose values were refused

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def pick(self, *keys: str) -> dict[str, Any]:
        """Returns the values of those keys that are set."""
        return {key: self.values[key] for key in keys if key in self.values}

    def build(self, model: type[_Model], **resolved: Any) -> _Model:
        """Returns the model with the `resolved` fields, and with each other field that is set here.

        So a key that has a field of its name, and needs no more checking, needs no code at all.
        """
        written = self.pick(*model.__struct_fields__)
        plain = {k: v.values if isinstance(v, Section) else v for k, v in written.items()}
        return model(**plain | resolved)

    def written(self, key: str) -> bool:
        """Returns whether the key was written. An invalid value counts, so it is not missing."""
        return key in self.places

    def section(self, key: str) -> "Section":
        """Returns a nested mapping, which is empty if it was not written."""
        found: Section = self.values.get(key) or Section(self._place_of(key))
        return found

    def refuse(self, key: str, cause: str, fix: str = "") -> None:
        self._place_of(key).refuse(cause, fix)

    def resolve(self, key: str, resolver: Callable[..., T], *context: Any) -> T | None:
        """Returns what `resolver` makes of the key's value, or None if it is unset or invalid."""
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
        """Returns the value. Raises Invalid for the node itself, and reports faults inside it."""

    def schema(self) -> Schema: ...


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
            _read_or_report(self.item, item, Position(place.report, item.line, path))
            for path, item in items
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
    """A mapping whose keys the user chooses."""

    key: Callable[[str], str]
    item: Shape

    def read(self, node: Node, place: Position) -> Section:
        section = Section(place)
        keeps_empty = isinstance(self.item, Scalar) and self.item.verbatim
        for name, item in _entries(node).items():
            if item.value is None or (item.unset and not keeps_empty):
                continue
            inside = place.child(name, item.line)
            key = _read_or_report(Scalar(self.key), Node(item.line, name), inside)
            if key is not None:
                _store(section, key, _read_or_report(self.item, item, inside), inside)
        return section

    def schema(self) -> Schema:
        return {"type": "object", "additionalProperties": _or_unset(self.item.schema())}


class Key(Struct, frozen=True):
    shape: Shape
    help: str
    required: bool = False
    also: tuple[str, ...] = ()  # other spellings


class KeyedMapping(Struct, frozen=True):
    """A mapping with a fixed set of keys."""

    keys: Mapping[str, Key]
    model: type[Struct] | None = None  # holds the defaults
    shorthand: Callable[[str], dict[str, str]] | None = None  # reads text given in its place
    holds_anchors: bool = False  # unknown keys are allowed if they only define YAML anchors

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
                _store(section, name, _read_or_report(self.keys[name].shape, item, inside), inside)
        for name, key in self.keys.items():
            if key.required and not section.written(name):
                fix = f"set it to {key.help[0].lower()}{key.help[1:]}"
                section.refuse(name, "is required", fix)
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
        if self.holds_anchors:
            schema["patternProperties"] = {"^(x-|[$]schema)": {}}
        return schema

    def _default(self, name: str) -> Schema:
        defaults = {each.name: each.default for each in fields(self.model)} if self.model else {}
        default = defaults.get(name)
        if not isinstance(default, int | str) or default == "":
            return {}
        # A default below the minimum stands for unset, and is not shown.
        least = self.keys[name].shape.schema().get("minimum", 0)
        return {} if isinstance(default, int) and default < least else {"default": default}


def matching(pattern: str, what: str, fix: str = "", *, lower: bool = False) -> Scalar:
    """Returns a shape that reads text which matches the pattern in full."""

    def parse(text: str) -> str:
        value = text.lower() if lower else text
        if not re.fullmatch(pattern, value, re.ASCII):
            raise Invalid(f"{quoted(text)} is not {what}", fix)
        return value

    return Scalar(parse, {"type": ["string", "number"]})


def choice(*words: str, also: Mapping[str, str] | None = None) -> Scalar:
    """Returns a shape that reads one of the words, in any case and with - or _."""
    spellings = {word: word for word in words} | dict(also or {})
    known = {_folded(spelling): word for spelling, word in spellings.items()}

    def parse(text: str) -> str:
        if _folded(text) not in known:
            cause = f"{quoted(text)} is not one of {', '.join(words)}"
            raise Invalid(cause, did_you_mean(text, words))
        return known[_folded(text)]

    return Scalar(parse, {"enum": list(spellings)})


def member_of(kind: type[Enum], also: Mapping[str, str] | None = None) -> Scalar:
    """Returns a shape that reads a member of the enum, spelled as for `choice`."""
    spelled = choice(*(member.value for member in kind), also=also)
    return Scalar(lambda text: kind(spelled.parse(text)), spelled.json)


def count(least: int = 0, most: int = 1_000_000) -> Scalar:
    def parse(text: str) -> int:
        # A leading zero means octal to some readers of YAML and not to others.
        match = re.fullmatch(r"\+?(-?(?:0|[1-9][0-9]{0,17}))(\.0)?", text)
        if not match:
            raise Invalid(f"{quoted(text)} is not a whole number", "use digits, with no leading 0")
        if not least <= int(match[1]) <= most:
            raise Invalid(f"{text} is out of range", f"the limits are {least} and {most:,}")
        return int(match[1])

    return Scalar(parse, _number(least, most, "^[0-9]*$"))


def duration(least: int = 1, most: int = YEAR) -> Scalar:
    def parse(text: str) -> int:
        seconds = _seconds(text)
        if not least <= seconds <= most:
            limits = f"the limits are {duration_text(least)} and {duration_text(most)}"
            raise Invalid(f"{text} is out of range", limits)
        return seconds

    return Scalar(parse, _number(least, most, "^[0-9. dhms]*$"))


def duration_text(seconds: int) -> str:
    """Returns a duration as the config would have it, in the largest unit that divides it."""
    unit = next(unit for unit, size in _SECONDS.items() if seconds % size == 0) if seconds else "s"
    return f"{seconds // _SECONDS[unit]}{unit}"


def commas(text: str) -> list[str]:
    return text.split(",")


def words(text: str) -> list[str]:
    """Splits the text into words as a shell would, though no shell ever sees it."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise Invalid(f"cannot be split into words: {error}", "write it as a list") from None


def _read_or_report(shape: Shape, node: Node, place: Position) -> Any:
    """Returns the node's value, or None after reporting why it is invalid."""
    try:
        return shape.read(node, place)
    except Invalid as error:
        place.refuse(error.cause, error.fix)
        return None


def _store(section: Section, name: str, value: Any, place: Position) -> None:
    """Records a key's value. Two spellings of one key are refused only if they disagree."""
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


def _seconds(text: str) -> int:
    if re.fullmatch(r"(0|[1-9][0-9]{0,17})(\.0)?", text):
        return int(text.removesuffix(".0"))
    part = r"([0-9]{1,9}(?:\.[0-9]{1,2})?) ?([dhms]) ?"
    if not re.fullmatch(f"(?:{part}){{1,4}}", text):
        raise Invalid(f"{quoted(text)} is not a duration", "write seconds, or 90s, 10m, 1h30m, 7d")
    return round(sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text)))


def _number(least: int, most: int, as_text: str) -> Schema:
    return {"type": ["integer", "string"], "minimum": least, "maximum": most, "pattern": as_text}


def _folded(word: str) -> str:
    return re.sub("[-_ ]", "", word.lower())


def _flag(text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise Invalid(f"{quoted(text)} is not true or false")
    return _FLAGS[text.lower()]


def _price(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]*)?|\.[0-9]+", text):
        raise Invalid(f"{quoted(text)} is not a price", "write US dollars, such as 2.70")
    return float(text)


def _path(text: str) -> str:
    if not text.startswith("/") or not text.isprintable():
        raise Invalid(f"{quoted(text)} is not an absolute path", "begin it with /")
    return normpath("/" + text.lstrip("/"))


def _mount_path(text: str) -> str:
    if ":" in text or "," in text:
        raise Invalid(f"{quoted(text)} holds : or , which Docker reads as separators")
    return _path(text)


def _verbatim(text: str) -> str:
    if "\0" in text:
        raise Invalid("holds a NUL character", "remove it")
    return text


def _one_line(text: str) -> str:
    line = _verbatim(text).rstrip("\r\n")
    if "\n" in line or "\r" in line:
        raise Invalid("holds a line break", "put long text in a file, and mount it")
    return line


TEXT = Scalar(str)
VERBATIM = Scalar(_verbatim, _ANY_SCALAR, verbatim=True)
ONE_LINE = Scalar(_one_line, _ANY_SCALAR, verbatim=True)
FLAG = Scalar(_flag, {"enum": [True, False, "true", "false"]})
PRICE = Scalar(_price, {"type": ["number", "string"], "minimum": 0})
PATH = Scalar(_path, {"type": "string", "pattern": "^(/|$)"})
MOUNT_PATH = Scalar(_mount_path, PATH.json)
