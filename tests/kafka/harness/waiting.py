"""Waits are for conditions, and never for a fixed time."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# How long anything may take before it counts as hung. It is generous because the machine may be busy.
PATIENCE = 120


def until(what: str, attempt: Callable[[], T | None], seconds: float = PATIENCE) -> T:
    """The first result that is true."""
    deadline = time.monotonic() + seconds
    while not (result := attempt()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s of waiting until {what}"
        time.sleep(0.05)
    return result


def meanwhile(step: Callable[[], object], action: Callable[..., object], *args: object) -> None:
    """Repeats `step` until `action`, which runs in another thread, has ended."""
    with ThreadPoolExecutor(1) as thread:
        acting = thread.submit(action, *args)
        while not acting.done():
            step()
        acting.result()
