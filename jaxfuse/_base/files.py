"""Writing the files that users keep."""

import tempfile
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Readers and rival writers see a whole file or none, and a failure leaves the old one."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(text)
        draft.replace(path)
