"""Every public name of a release still imports. released-names.txt has one module a line."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_tpu.aliases import ALIASES

TESTS = Path(__file__).parent
RELEASED = {
    module: names
    for module, *names in map(str.split, (TESTS / "released-names.txt").read_text().splitlines())
}


def test_every_released_name_imports():
    missing = [
        f"{module}.{name}"
        for module, names in RELEASED.items()
        for name in names
        if not hasattr(importlib.import_module(module), name)
    ]
    assert missing == []


def test_a_program_written_with_old_names_reads_and_writes_the_cache(tmp_path):
    program = f"""
from pathlib import Path
import slurm_tpu.core.memory
from slurm_tpu.core import labels
from slurm_tpu.core.fleet import Fleet, ladder
from slurm_tpu.core.memory import Memory, Phase, Record
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.folder import Folder

cache = Cache(Folder(Path({str(tmp_path)!r})))
written = Memory(records={{"a-0": Record(Phase.RELEASING, heard=1, parked=True)}})
cache.update(0, lambda _: written)
assert cache.read(0) == written and isinstance(cache.read(0), slurm_tpu.core.memory.Memory)
print(labels.OWNER, callable(ladder))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("slurm_tpu_owner True\n", "")


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        from slurm_tpu.core.memory import Recollection  # noqa: F401


def test_the_package_itself_uses_no_old_module():
    old = "|".join(re.escape(f"slurm_tpu.{name}") for name in ALIASES if ":" not in name)
    files = (TESTS.parent / "slurm_tpu").rglob("*.py")
    assert [f for f in files if re.search(rf"^ *from ({old}) ", f.read_text(), re.MULTILINE)] == []
