from types import SimpleNamespace

import pytest

from slurm_tpu.cli.main import main


@pytest.fixture
def cli(capsys):
    def run(*words):
        status = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def saved(tmp_path):
    def save(text, name="slurm-tpu.yaml"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return save
