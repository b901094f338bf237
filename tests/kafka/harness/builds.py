"""What the cases fetch or compile is kept under `target/kafka`, and made again only when its sources change."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

CASES = Path(__file__).resolve().parents[1]
SOURCE = CASES.parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", SOURCE / "target"))


def built(name: str, sources: Iterable[Path], build: Callable[[Path], object]) -> Path:
    """The folder that `build` has filled from these sources. Runs that go on side by side take turns at it."""
    folder = TARGET / "kafka" / name
    stamp = folder / "sources.sha256"
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sorted(sources))).hexdigest()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(f"{name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != digest:
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            stamp.write_text(digest)
    return folder
