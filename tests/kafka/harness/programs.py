"""Applications that run beside a cluster, unaware of which broker it is."""

import functools
import signal
import subprocess
import sys
import uuid
import venv
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .builds import CASES, built
from .cluster import Cluster, environment
from .waiting import PATIENCE, until

T = TypeVar("T")


class Program:
    """A running process, and all that it has printed."""

    def __init__(self, cluster: Cluster, command: list[str]) -> None:
        self._log = cluster.home / f"program-{uuid.uuid4().hex[:8]}.log"
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                command, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def check_running(self) -> None:
        status = self._process.poll()
        assert status is None, f"{self._process.args!r} has exited with {status}:\n{self.output[-4000:]}"

    def until(self, what: str, attempt: Callable[[], T | None]) -> T:
        """Gives up as soon as the program exits."""

        def attempt_while_running() -> T | None:
            self.check_running()
            return attempt()

        return until(f"{what} (see {self._log})", attempt_while_running)

    def send_signal(self, number: signal.Signals) -> None:
        self.check_running()
        self._process.send_signal(number)

    def stop(self) -> None:
        """Lets it shut down in order."""
        self.check_running()
        self._process.terminate()
        self._process.wait(PATIENCE)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


@functools.cache
def quix_python() -> Path:
    """Quix Streams needs an older confluent-kafka than the cases use, so it has an environment of its own."""
    requirements = CASES / "quix/requirements.txt"

    def install(folder: Path) -> None:
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin/python3"), "--disable-pip-version-check"]
        # Most of the modules are never imported, and compiling them would take longer than all the rest.
        subprocess.run([*pip, "install", "--quiet", "--no-compile", "--requirement", str(requirements)], check=True)

    return built("quix", [requirements], install) / "bin/python3"
