"""Makes the old names in `aliases` importable, so that no module has to keep a stub for them."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from slurm_tpu.aliases import ALIASES

_PREFIX = "slurm_tpu."


class AliasFinder:
    """An old module is the new one itself, and finds the names that left it by `__getattr__`."""

    def __init__(self) -> None:
        self._modules = {
            _PREFIX + old: _PREFIX + new for old, new in ALIASES.items() if ":" not in old
        }
        self._names: dict[str, dict[str, str]] = defaultdict(dict)  # by today's module
        for old, new in ALIASES.items():
            module, _, name = (_PREFIX + old).partition(":")
            if name:
                self._names[self._modules.get(module, module)][name] = _PREFIX + new

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._modules:
            return ModuleSpec(name, _MovedModule(name, self._modules[name]))
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin, self._names[name])
        return spec


class _MovedModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(self.path)


class _WithOldNames(SourceFileLoader):
    def __init__(self, name: str, path: str, names: dict[str, str]) -> None:
        super().__init__(name, path)
        self._names = names

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_resolve, self.name, self._names)


def _resolve(module: str, names: dict[str, str], name: str) -> object:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, attributes = names[name].partition(":")
    return reduce(getattr, attributes.split("."), importlib.import_module(home))
