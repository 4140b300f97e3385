"""Python values as Lua source."""

from collections.abc import Iterable, Mapping


def boolean(value: bool) -> str:
    return "true" if value else "false"


def record(**fields: int | str) -> str:
    return f"{{ {', '.join(f'{key} = {value}' for key, value in fields.items())} }}"


def flags(values: Mapping[str, bool]) -> str:
    fields = (f"[{lua_string(key)}] = {boolean(value)}" for key, value in values.items())
    return f"{{ {', '.join(fields)} }}"


def table(name: str, entries: Mapping[str, int | str]) -> list[str]:
    rows = [f"  [{lua_string(key)}] = {value}," for key, value in entries.items()]
    return [f"local {name} = {{", *rows, "}"] if rows else [f"local {name} = {{}}"]


def set_table(name: str, members: Iterable[str]) -> list[str]:
    return table(name, dict.fromkeys(sorted(members), "true"))


def lua_string(text: str) -> str:
    """A literal that Lua 5.1 to 5.4 read back byte for byte."""
    data = text.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03}" for b in data)
    return f'"{"".join(plain)}"'
