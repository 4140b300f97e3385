"""Making other people's text safe to show."""


def printable(text: str, limit: int = 2000) -> str:
    """One line with no control characters, cut to `limit`."""
    head = text[: limit * 4]
    if not head.isprintable():
        head = "".join(char if char.isprintable() else " " for char in head)
    line = " ".join(head.split())
    return line if len(line) <= limit else line[: limit - 3] + "..."
