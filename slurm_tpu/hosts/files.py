"""The site's hooks and included files as hosts get them, in metadata or over the link."""

import base64
import zlib
from functools import lru_cache

from slurm_tpu.core.values.site import Hook, Include
from slurm_tpu.worker.settings import File


@lru_cache(maxsize=256)
def packed(source: Hook | Include) -> File | None:
    """Returns the file as it is sent, or None if the controller does not have it."""
    if source.content is None:
        return None
    content = base64.b64encode(zlib.compress(source.content)).decode()
    if access := source.private:
        return File(content, access.mode, access.uid, access.gid)
    return File(content, 0o755 if isinstance(source, Hook) else 0o644, 0, 0)
