"""A temporary folder for the files of a compiler or an assembler."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wavegen.forking import delaying_forks
from wavegen.ir import Error

_ROOM_BYTES = 4 * 2**20  # more than the files of a large kernel


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """If anything fails while the folder has no room, that is given as the cause: a tool may just crash of it."""
    parent = "any folder"
    try:
        parent = tempfile.gettempdir()
        os.makedirs(parent, mode=0o700, exist_ok=True)  # Python remembers it, and a cleaner may since have removed it
        with delaying_forks(), tempfile.TemporaryDirectory(prefix="wavegen-", ignore_cleanup_errors=True) as folder:
            try:
                yield Path(folder)
            except Exception:
                Path(folder, "room").write_bytes(os.urandom(_ROOM_BYTES))
                raise
    except OSError as error:
        advice = "free some space, or set TMPDIR to a folder that can be written"
        raise Error(f"cannot write temporary files in {parent}: {error.strerror}; {advice}") from None
