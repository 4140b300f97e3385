"""Keeps an exception in one slice, job or decision from ending the whole plan."""

from collections.abc import Callable
from contextlib import AbstractContextManager

# Takes the name of what is being decided. `contextlib.nullcontext` is the guard that hides nothing.
Guard = Callable[[str], AbstractContextManager[object]]


class Problems:
    """Collects what needs an admin, by the slice, job or decision that it concerns."""

    def __init__(self) -> None:
        self.found: dict[str, str] = {}

    def guard(self, subject: str) -> AbstractContextManager[object]:
        """Returns a context that records an exception as a problem of `subject`, and carries on."""
        return _Boundary(self.found, subject)


class _Boundary:
    """The context itself. A plan enters thousands, and `contextmanager` is several times slower."""

    def __init__(self, found: dict[str, str], subject: str) -> None:
        self._found = found
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._found.setdefault(self._subject, f"cannot be planned for: {error!r}")
        return True
