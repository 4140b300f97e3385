"""Single values, read from the text that was written."""

import re
import shlex
from collections.abc import Mapping
from posixpath import normpath

from slurm_tpu.config.problems import Invalid, did_you_mean, quoted
from slurm_tpu.config.shapes import Scalar, Schema

_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_ANY_SCALAR = {"type": ["string", "number", "boolean"]}
YEAR = 365 * 86400


def matching(pattern: str, what: str, fix: str = "", *, lower: bool = False) -> Scalar:
    def parse(text: str) -> str:
        value = text.lower() if lower else text
        if not re.fullmatch(pattern, value, re.ASCII):
            raise Invalid(f"{quoted(text)} is not {what}", fix)
        return value

    return Scalar(parse, {"type": ["string", "number"]})


def choice(*words: str, also: Mapping[str, str] | None = None) -> Scalar:
    """A scalar that takes one of the words, in any case and with - or _."""
    spellings = {word: word for word in words} | dict(also or {})
    known = {_folded(spelling): word for spelling, word in spellings.items()}

    def parse(text: str) -> str:
        if _folded(text) not in known:
            cause = f"{quoted(text)} is not one of {', '.join(words)}"
            raise Invalid(cause, did_you_mean(text, words))
        return known[_folded(text)]

    return Scalar(parse, {"enum": list(spellings)})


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
    """A duration as the config would take it, in the largest unit that divides it."""
    unit = next(unit for unit, size in _SECONDS.items() if seconds % size == 0) if seconds else "s"
    return f"{seconds // _SECONDS[unit]}{unit}"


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


def commas(text: str) -> list[str]:
    return text.split(",")


def words(text: str) -> list[str]:
    """Split the text into words as a shell would, though no shell ever sees it."""
    try:
        return shlex.split(text)
    except ValueError as error:
        raise Invalid(f"cannot be split into words: {error}", "write it as a list") from None


TEXT = Scalar(str)
VERBATIM = Scalar(_verbatim, _ANY_SCALAR, verbatim=True)
ONE_LINE = Scalar(_one_line, _ANY_SCALAR, verbatim=True)
FLAG = Scalar(_flag, {"enum": [True, False, "true", "false"]})
PRICE = Scalar(_price, {"type": ["number", "string"], "minimum": 0})
PATH = Scalar(_path, {"type": "string", "pattern": "^(/|$)"})
MOUNT_PATH = Scalar(_mount_path, PATH.json)
