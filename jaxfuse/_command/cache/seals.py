"""A seal at the end of an entry says that it is whole, and how long it took to compile.

JAX writes an entry in place, never replaces it, and records only whole seconds. It does not see
the seal: zlib stops at the end of its own stream, and for Zstandard this is a skippable frame.
"""

import contextlib
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

# Zstandard's mark of a skippable frame, that frame's length, the seconds and the checksum.
_FRAME, _CHECKSUM = struct.Struct("<IId"), struct.Struct("<I")
_SKIPPABLE, _LENGTH = 0x184D2A50, 12


class Whole(NamedTuple):
    content: memoryview
    seconds: float


def seal(entry: Path, seconds: float, content: bytes | None = None) -> int:
    """Seal what JAX has written, or else write `content` first. Gives the entry's size.

    Whatever cut JAX's writing short, such as a full disk, makes this raise an `OSError`.
    """
    with entry.open("r+b" if content is None else "wb") as file:
        if content is None:
            content = file.read()
        else:
            file.write(content)
        frame = _FRAME.pack(_SKIPPABLE, _LENGTH, seconds)
        file.write(frame + _CHECKSUM.pack(zlib.crc32(frame, zlib.crc32(content))))
        return file.tell()


def opened(entry: Path) -> Whole | None:
    """A whole entry is marked as used just now. Any other is deleted, so that JAX replaces it."""
    with contextlib.suppress(OSError, struct.error):
        content = memoryview(entry.read_bytes())
        sealed, checksum = content[: -_CHECKSUM.size], content[-_CHECKSUM.size :]
        mark, _, seconds = _FRAME.unpack(sealed[-_FRAME.size :])
        if mark == _SKIPPABLE and _CHECKSUM.pack(zlib.crc32(sealed)) == checksum:
            os.utime(entry)
            return Whole(sealed[: -_FRAME.size], seconds)
    entry.unlink(missing_ok=True)
    return None
