"""Where peers are installed."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "attnscope"


def digest(sources: Iterable[Path]) -> str:
    """Goes into a built program's name, so that one from other sources is never run."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:12]
