"""Writing a file that appears whole or not at all."""

from __future__ import annotations

import glob
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


def _without_a_name(folder: Path) -> int | None:
    """A file that vanishes with its process, where the system has such files, as Linux does."""
    with suppress(AttributeError, OSError):
        os.stat("/proc/self/fd")  # it gets its name through there
        return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666)
    return None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A draft, which takes the place of `path` if the block succeeds.

    Where a draft must have a name from the start, the next save removes that of a killed one.
    """
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {target.parent}.")
    stem = f".{target.name[:48]}.{uuid.uuid5(uuid.NAMESPACE_URL, ascii(target.name)).hex[:8]}"
    for stale in target.parent.glob(f"{glob.escape(stem)}.*.draft"):
        with suppress(OSError):
            stale.unlink()
    draft = target.with_name(f"{stem}.{uuid.uuid4().hex[:8]}.draft")
    nameless = _without_a_name(target.parent)
    try:
        with open(draft if nameless is None else nameless, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:  # Python follows the link only if it is given a descriptor.
                os.link(f"/proc/self/fd/{nameless}", draft, src_dir_fd=nameless)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
