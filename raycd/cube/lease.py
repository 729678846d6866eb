"""The lease, which lets one run at a time write to a cube.

A run makes a claim, an object that is created only if it does not exist and is never rewritten. It
holds the cube for as long as that object is there. To take over from a dead run, the next one
creates the claim with the next number, and deletes the old one.
"""

from __future__ import annotations

import datetime as dt
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from raycd.core.errors import LeaseError, StoreError
from raycd.cube.store import LEASE, PARTIAL, Claim, Store

HEARTBEAT = f"{LEASE}/heartbeat"
BEAT = 2.0  # seconds between heartbeats
SILENCE = 60.0  # seconds without one, by the watcher's own clock, after which a holder is dead

log = logging.getLogger("raycd")
_tokens: set[str] = set()  # of the runs that are going on in this process


@dataclass(frozen=True)
class Holder:
    """What a claim says of its run."""

    token: str
    host: str
    pid: int
    since: str
    pid_space: str  # a pid means the same process wherever this is the same
    started: float  # seconds after boot, which tell a process from a later one with its pid

    @classmethod
    def here(cls) -> Holder:
        since = f"{dt.datetime.now(dt.UTC):%Y-%m-%d %H:%M:%S} UTC"
        started = _started(psutil.Process())
        return cls(
            uuid.uuid4().hex, socket.gethostname(), os.getpid(), since, _pid_space(), started
        )

    @classmethod
    def of(cls, claim: Claim) -> Holder | None:
        try:
            record = json.loads(claim.content)
            return cls(
                token=record["token"], host=record["host"], pid=record["pid"],
                since=record["since"], pid_space=record["pid_space"], started=record["started"],
            )  # fmt: skip
        except (ValueError, TypeError, KeyError):  # a local file exists before its content does
            return None

    def to_record(self) -> dict[str, object]:
        """Return the stored JSON object, whose keys cube format 1 fixes."""
        return {
            "token": self.token, "host": self.host, "pid": self.pid,
            "since": self.since, "pid_space": self.pid_space, "started": self.started,
        }  # fmt: skip

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}, since {self.since}"


@contextmanager
def lease(store: Store) -> Iterator[Store]:
    """Hold the cube. The store that this yields writes only until the lease ends or is lost."""
    me, ended = Holder.here(), threading.Event()
    _tokens.add(me.token)
    try:
        held = _take(store, json.dumps(me.to_record()).encode())
        heart = threading.Thread(target=_beat, args=(held, ended), name="raycd-lease", daemon=True)
        heart.start()
        try:
            yield held
        finally:
            ended.set()
            heart.join()
            _release(held)
    finally:
        _tokens.discard(me.token)


def holder(store: Store) -> str | None:
    """The run that holds the cube, unless this machine can see that it has ended."""
    living = [claim for claim in _claims(store) if _is_running(claim) is not False]
    return _name(living[-1]) if living else None


def back_off_if_held(store: Store) -> None:
    """Spare a second run its planning. Only `lease` decides who gets the cube."""
    for claim in _claims(store):
        _watch(store, claim, 1.5 * BEAT)


def _take(store: Store, content: bytes) -> Store:
    dead = _claims(store)
    for claim in dead:
        if _is_running(claim) is None:
            log.info("Waiting up to %.0f s for a sign of life from %s.", SILENCE, _name(claim))
        _watch(store, claim, SILENCE)
    mine = Claim(f"{LEASE}/{_number(dead[-1].key) + 1 if dead else 0}", content)
    store.create(mine.key, content)
    held, now = store.under(mine), _claims(store)
    rivals = [claim for claim in now if claim != mine and claim not in dead]
    if rivals or mine not in now:
        _release(held)
        raise _busy(store, rivals[-1] if rivals else None)
    held.delete([claim.key for claim in now if claim != mine])
    # Only now: a writer that was frozen after its last check then has no file to move into place.
    held.delete(held.keys(PARTIAL))
    return held


def _watch(store: Store, claim: Claim, seconds: float) -> None:
    """Raise at the first sign that a claim's run is alive, and return if there is none."""
    running = _is_running(claim)
    if running:
        raise _busy(store, claim)
    if running is None:
        beat, deadline = store.get(HEARTBEAT), time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(BEAT / 8)
            latest = store.get(HEARTBEAT)
            if store.get(claim.key) != claim.content:
                return
            if latest and latest != beat:
                raise _busy(store, claim)


def _beat(held: Store, ended: threading.Event) -> None:
    with suppress(LeaseError):  # the run learns of it at its next write
        while not ended.wait(BEAT):
            with suppress(StoreError):
                held.put(HEARTBEAT, uuid.uuid4().bytes)


def _release(held: Store) -> None:
    assert held.claim
    with suppress(LeaseError, StoreError):  # what stays behind is taken over like a dead run's
        held.delete([HEARTBEAT, held.claim.key])


def _claims(store: Store) -> list[Claim]:
    keys = sorted((key for key in store.keys(LEASE) if _number(key) >= 0), key=_number)
    return [Claim(key, content) for key in keys if (content := store.get(key)) is not None]


def _number(key: str) -> int:
    name = key.removeprefix(f"{LEASE}/")
    return int(name) if name.isdecimal() else -1


def _is_running(claim: Claim) -> bool | None:
    """None where only the heartbeat can tell: on another machine, or of a suspended process."""
    run = Holder.of(claim)
    if run is None or run.pid_space != _pid_space():
        return None
    if run.pid == os.getpid():
        return run.token in _tokens
    try:
        process = psutil.Process(run.pid)
        state, started = process.status(), _started(process)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None
    if state == psutil.STATUS_ZOMBIE or abs(started - run.started) > 1:
        return False
    return None if state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP) else True


def _pid_space() -> str:
    """Containers may share a host name, or a kernel, and still not see each other's processes."""
    parts = [socket.gethostname()]
    with suppress(OSError):  # not Linux
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(str(Path("/proc/self/ns/pid").readlink()))
    return " ".join(parts)


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def _name(claim: Claim | None) -> str:
    return str((claim and Holder.of(claim)) or "a run that is just starting")


def _busy(store: Store, claim: Claim | None) -> LeaseError:
    return LeaseError(
        f"{store.url} is held by another run: {_name(claim)}. "
        "Wait for it to end, or stop it, and then run this command again."
    )
