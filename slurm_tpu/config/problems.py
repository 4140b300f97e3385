"""The problems of a config file, gathered so that one run reports them all."""

from collections.abc import Iterable

from msgspec import Struct

from slurm_tpu.errors import UsageError

MAX_PROBLEMS = 100


class Problem(Struct, frozen=True):
    file: str
    line: int  # 0: the file as a whole
    key: str
    cause: str
    fix: str = ""

    @property
    def where(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.key}" if self.key else place

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" + (f"; {self.fix}" if self.fix else "")


class ConfigError(UsageError):
    """An invalid config. Its message has one line for each problem, in the file's order."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = tuple(sorted(problems, key=lambda problem: problem.line))
        super().__init__("\n".join(map(str, self.problems)))


class Invalid(Exception):
    """An invalid value. The code that catches this adds the file, line and key."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


class ProblemList:
    """The problems found so far in one file."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.problems: list[Problem] = []

    def add(self, line: int, key: str, cause: str, fix: str = "") -> None:
        self.problems.append(Problem(self.file, line, key, cause, fix))
        if len(self.problems) >= MAX_PROBLEMS:
            raise self.fatal(0, f"stopped after {MAX_PROBLEMS} problems", "fix these first")

    def fatal(self, line: int, cause: str, fix: str = "") -> ConfigError:
        """Returns the error to raise when reading cannot go on, with the problems so far."""
        return ConfigError(*self.problems, Problem(self.file, line, "", cause, fix))

    def raise_if_any(self) -> None:
        if self.problems:
            raise ConfigError(*self.problems)


def quoted(text: str) -> str:
    """Returns a user's text in quotes, cut short and with its invisible characters escaped."""
    return repr(text if len(text) <= 120 else text[:117] + "...")


def key_path(parent: str, key: str) -> str:
    """Returns the dotted path by which a message names a key."""
    shown = key if key.isprintable() and 0 < len(key) <= 120 else quoted(key)
    return f"{parent}.{shown}" if parent else shown


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that `word` is most likely a misspelling of, if any."""
    import difflib  # imported late, as a valid config never needs it

    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:120].lower(), by_lower, n=1, cutoff=0.75)
    return by_lower[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns "did you mean X?" for the closest known word, or "" if none is close."""
    meant = closest(word, known)
    return f"did you mean {meant}?" if meant else ""
