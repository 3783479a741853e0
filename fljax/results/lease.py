"""A run's claim on a cell. It needs neither file locks nor hard links, which some network folders lack.

The claim is a small file that its owner touches every few seconds. It lapses when the owner's process is gone or,
seen from another machine, when it has not been touched for a while. Should two runs ever both believe that they hold a
cell, the file names only one of them, and the other stops at its next write.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import TypedDict, cast

import psutil

from fljax.files import write_atomically

HEARTBEAT_SECONDS = 5.0
LAPSE_SECONDS = 90.0
WRITING_SECONDS = 2.0
"""How long a claim may be empty before its maker is taken for dead."""


class LeaseLost(Exception):
    """Another run has taken the cell."""


class _Owner(TypedDict):
    machine: str
    pid: int
    started: float
    token: str


def _machine() -> str:
    """Processes with the same value see each other's ids. Containers may share a host's name and not its ids."""
    try:
        space = os.readlink("/proc/self/ns/pid") + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        space = ""
    return f"{socket.gethostname()} {space}"


def _start_of_process(pid: int) -> float:
    """In seconds after boot, which a change of the clock leaves alone."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _read(path: Path) -> _Owner | None:
    try:
        owner = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return cast(_Owner, owner) if isinstance(owner, dict) and owner.keys() >= _Owner.__required_keys__ else None


def is_held(path: Path) -> bool:
    try:
        age = time.time() - path.stat().st_mtime
    except OSError:
        return False
    owner = _read(path)
    if owner is None:
        return age < WRITING_SECONDS
    if owner["machine"] != _machine():
        return age < LAPSE_SECONDS
    try:
        alive = psutil.Process(owner["pid"]).status() != psutil.STATUS_ZOMBIE
        return alive and abs(_start_of_process(owner["pid"]) - owner["started"]) < 2 and age < LAPSE_SECONDS
    except psutil.Error:
        return False


class Lease:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._token = uuid.uuid4().hex
        self._released = threading.Event()

    def acquire(self) -> bool:
        """Claim the cell, unless a live run holds it."""
        pid = os.getpid()
        owner = json.dumps({"machine": _machine(), "pid": pid, "started": _start_of_process(pid), "token": self._token})
        try:
            with self._path.open("x") as file:
                file.write(owner)
        except FileExistsError:
            if is_held(self._path):
                return False
            write_atomically(self._path, owner)
            time.sleep(0.2)  # another run may have found the same lapsed claim, and the later write wins
        if not self.held:
            return False
        threading.Thread(target=self._beat, daemon=True).start()
        return True

    @property
    def held(self) -> bool:
        return (owner := _read(self._path)) is not None and owner["token"] == self._token

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                if self.held:
                    os.utime(self._path)

    def confirm(self) -> None:
        if not self.held:
            raise LeaseLost

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if self.held:
                self._path.unlink()
