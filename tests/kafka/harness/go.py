"""The programs of the Go module in `go/`."""

import functools
import subprocess
from pathlib import Path

from .builds import CASES, built

MODULE = CASES / "go"


@functools.cache
def program(name: str) -> Path:
    """The one whose source is in `go/NAME`."""

    def build(folder: Path) -> None:
        subprocess.run(["go", "build", "-buildvcs=false", "-o", folder / name, f"./{name}"], cwd=MODULE, check=True)

    return built(f"go-{name}", [MODULE / "go.mod", *(MODULE / name).glob("*.go")], build) / name
