"""The private folder that compiled programs are kept in."""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from jaxfuse._base import machine

# The format of `seals.py` is part of the path, so that no other is ever misread.
FORMAT = 1
# Every run looks at every entry once, so their number is capped as well.
MOST_BYTES, MOST_ENTRIES = 2**30, 10_000
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def prepared(root: Path) -> Path:
    """This machine's folder under `root`. An `OSError` says why there can be none."""
    name = hashlib.sha256(f"{FORMAT} {machine.processor()}".encode()).hexdigest()[:16]
    root = Path(os.path.realpath(root))
    root.parent.mkdir(parents=True, exist_ok=True)
    for above in root.parents:
        # With the sticky bit, as in /tmp, nobody can replace another user's folder.
        if above.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            _refuse(above)
    shared, own = root / "compiled", root / "compiled" / name
    for folder in root, shared, own:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.stat()
        if found.st_mode & _OTHERS_WRITE or (os.name == "posix" and found.st_uid != os.geteuid()):
            _refuse(folder)
    if not os.access(own, os.W_OK):
        raise PermissionError(f"{own} is read-only")
    # An entry holds its program's constants.
    shared.chmod(0o700)
    _prune(shared)
    return own


def _refuse(folder: Path) -> None:
    # Windows has no such modes, and keeps a user's own folders private.
    if os.name == "posix":
        raise PermissionError(f"other users can write to {folder}, and an entry is code")


def _prune(shared: Path) -> None:
    """Delete the entries that were used longest ago, of whichever machine, down to the caps."""
    entries = []
    for folder in os.scandir(shared):
        for entry in os.scandir(folder) if folder.is_dir(follow_symlinks=False) else ():
            # Another process may be pruning too.
            with contextlib.suppress(OSError):
                found = entry.stat(follow_symlinks=False)
                entries.append((found.st_mtime, found.st_size, entry.path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(entries, reverse=True), 1):
        total += size
        if total > MOST_BYTES or count > MOST_ENTRIES:
            with contextlib.suppress(OSError):
                os.unlink(path)
