"""The pause under which `uninstall` looks for TPUs, so that none is created after the look.

It outlasts `uninstall`, because another controller may still have our nodes. `install` ends it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_tpu.errors import Error
from slurm_tpu.install.plan import Controller
from slurm_tpu.state.files import Pauses
from slurm_tpu.state.folder import Folder

_REASON = "slurm-tpu uninstall"


@contextmanager
def paused(controller: Controller, *, force: bool) -> Iterator[None]:
    """Pauses every nodeset, and undoes that if the block fails. An admin's pause stays as it is.

    `pause` returns once the driver has made a pass, so any earlier create is then in the cache.
    """
    config, user = controller.config, controller.user
    already = _pauses(controller).read(config)
    is_installed = controller.target.site.our_include is not None
    names = [each.name for each in config.nodesets if is_installed and each.name not in already]
    try:
        for name in names:
            done = user.slurm_tpu("pause", name, f"--reason={_REASON}")
            if done.returncode and not force:
                raise Error(
                    f"nothing was removed, as pausing {name} failed: {done.stderr.strip()}\n"
                    "Fix that, or pass --force."
                )
        yield
    except BaseException:
        for name in names:
            user.slurm_tpu("unpause", name)
        raise


def end(controller: Controller) -> None:
    """Ends the pauses that an `uninstall` has left."""
    for name, notice in _pauses(controller).read(controller.config).items():
        if f"({_REASON})" in notice:
            controller.user.slurm_tpu("unpause", name)


def _pauses(controller: Controller) -> Pauses:
    return Pauses(Folder(Path(controller.config.state_dir)))
