"""Evaluates Terraform's expressions, as far as their values are known without a deployment.

A blueprint writes them as `$(...)`, and a .tfvars file reaches us with them as `${...}`.
python-hcl2 cannot evaluate them. Numbers and booleans are text here, as in everything that we read.
"""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Struct

from slurm_tpu.config.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES, quoted
from slurm_tpu.config.importers.cluster import Settings

# A value that is computed only when needed, so a conditional's other branch may be unknown.
_Lazy = Callable[[], Any]

_NAME = r"[A-Za-z_][\w-]*"
_STRING = r'"(?:[^"\\$%]|[$%](?!\{))*"'
_TOKEN = re.compile(rf"\s*({_STRING}|[0-9]+|{_NAME}|[=!<>]=|&&|\|\||\S)")
_LITERALS = {"true": "true", "false": "false", "null": None}
_BY_PRECEDENCE = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/"))
_ON_NUMBERS: dict[str, Callable[[int, int], int]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
}


class Syntax(Struct, frozen=True):
    """How a kind of file marks an expression in its text."""

    opening: re.Pattern[str]  # its group `escaped` holds the text that an escape stands for
    closing: str
    unsupported: re.Pattern[str]


BLUEPRINT = Syntax(re.compile(r"\\(?P<escaped>\$\()|\$\("), ")", re.compile(r"^\s*\(\("))
TFVARS = Syntax(
    re.compile(r"[$%](?P<escaped>(?<=\$)\$\{|(?<=%)%\{)|\$\{"), "}", re.compile(r"(?<!%)%\{")
)


class Unknown(Exception):
    """A value cannot be worked out. `variable` names any variable that lacks a value."""

    def __init__(self, cause: str, variable: str = "") -> None:
        super().__init__(cause)
        self.variable = variable


class _Unsupported(Exception):
    """An expression has a form, a name or a type that we do not know."""


class Scope:
    """The variables and module outputs that expressions may refer to."""

    def __init__(self, syntax: Syntax, variables: Settings) -> None:
        self._syntax = syntax
        self._variables = variables
        self.outputs: dict[str, Settings] = {}  # those that are known, by module id
        self._steps = 0

    def variable(self, name: str, depth: int = 0) -> Any:
        """Returns a deployment variable's value. The toolkit demands a value for a blank one."""
        if self._variables.get(name) is None:
            raise Unknown("has no value", name)
        return self.value(self._variables[name], depth + 1)

    def value(self, value: Any, depth: int = 0) -> Any:
        """Returns the value with all of its expressions worked out, or raises Unknown."""
        self._steps += 1
        if depth > MAX_DEPTH or self._steps > MAX_VALUES:
            raise Unknown("has a variable that refers to itself or expands without end")
        if isinstance(value, dict):
            return {key: self.value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, depth + 1) for item in value]
        try:
            return value and self._text(value, depth)
        except (_Unsupported, RecursionError):
            raise Unknown(f"cannot work out {quoted(value)}") from None

    def _text(self, text: str, depth: int) -> Any:
        if self._syntax.unsupported.search(text):
            raise _Unsupported
        done, position = "", 0
        while opening := self._syntax.opening.search(text, position):
            done += text[position : opening.start()]
            part, position = opening["escaped"], opening.end()
            if part is None:
                parser = _Parser(text, position, partial(self._look_up, depth))
                part, position = parser.until(self._syntax.closing)(), parser.position
            if opening.start() == 0 and position == len(text):
                return part
            if not isinstance(part, str) or len(done) > MAX_BYTES:
                raise _Unsupported
            done += part
        return done + text[position:]

    def _look_up(self, depth: int, holder: str, name: str) -> Any:
        if holder == "vars":
            return self.variable(name, depth)
        return _item(self.outputs.get(holder), name)


class _Parser:
    """Reads one expression: literals, lists, references, operators and conditionals."""

    def __init__(self, text: str, position: int, look_up: Callable[[str, str], Any]) -> None:
        self._text = text
        self.position = position
        self._look_up = look_up

    def until(self, closing: str) -> _Lazy:
        expression = self._conditional()
        if not self._accept(closing):
            raise _Unsupported
        return expression

    def _conditional(self) -> _Lazy:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        if_true, if_false = self.until(":"), self._conditional()
        return lambda: if_true() if _boolean(condition()) else if_false()

    def _binary(self, level: int) -> _Lazy:
        if level == len(_BY_PRECEDENCE):
            return self._unary()
        left = self._binary(level + 1)
        while sign := self._accept(*_BY_PRECEDENCE[level]):
            left = partial(_apply, sign, left, self._binary(level + 1))
        return left

    def _unary(self) -> _Lazy:
        if self._accept("!"):
            operand = self._unary()
            return lambda: _text(not _boolean(operand()))
        value = self._primary()
        while sign := self._accept(".", "["):
            key = partial(str, self._next()) if sign == "." else self.until("]")
            value = partial(_apply, "[", value, key)
        return value

    def _primary(self) -> _Lazy:
        token = self._next()
        if token == "(":
            return self.until(")")
        if token == "[":
            return self._list()
        if token in _LITERALS:
            return lambda: _LITERALS[token]
        if re.fullmatch(f"{_STRING}|0|[1-9][0-9]*", token):
            return lambda: token.strip('"')
        if re.fullmatch(_NAME, token) and self._accept("."):
            return partial(self._look_up, token, self._next())
        raise _Unsupported

    def _list(self) -> _Lazy:
        items: list[_Lazy] = []
        while not self._accept("]"):
            items.append(self._conditional())
            self._accept(",")
        return lambda: [item() for item in items]

    def _next(self) -> str:
        if not (token := _TOKEN.match(self._text, self.position)):
            raise _Unsupported
        self.position = token.end()
        return token[1]

    def _accept(self, *wanted: str) -> str:
        """Takes and returns the next token if it is one of these. Otherwise returns ""."""
        token = _TOKEN.match(self._text, self.position)
        return self._next() if token and token[1] in wanted else ""


def _apply(sign: str, left: _Lazy, right: _Lazy) -> Any:
    if sign == "[":
        return _item(left(), right())
    if sign in ("==", "!="):
        return _text(_equal(left(), right()) == (sign == "=="))
    if sign == "&&":
        return _text(_boolean(left()) and _boolean(right()))
    if sign == "||":
        return _text(_boolean(left()) or _boolean(right()))
    first, second = _number(left()), _number(right())
    if sign == "/" and (second == 0 or first % second):
        raise _Unsupported
    return _text(_ON_NUMBERS[sign](first, second))


def _item(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict) and isinstance(key, str) and key in holder:
        return holder[key]
    if isinstance(holder, list) and 0 <= _number(key) < len(holder):
        return holder[_number(key)]
    raise _Unsupported


def _equal(first: Any, second: Any) -> bool:
    if first == second:
        return True
    with suppress(_Unsupported):
        return _boolean(first) == _boolean(second)
    with suppress(TypeError, ValueError):
        if float(first) == float(second):  # 2.10 equals 2.1 unless it was quoted
            raise _Unsupported
    return False


def _boolean(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise _Unsupported
    return str(value).lower() == "true"


def _number(value: Any) -> int:
    if not re.fullmatch("0|-?[1-9][0-9]{0,17}", str(value)):
        raise _Unsupported
    return int(value)


def _text(value: int) -> str:
    return str(value).lower()
