"""One run at a time writes to a cube, and a dead one does not keep it."""

import dataclasses
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import xarray as xr

import raycd
from raycd.core.errors import LeaseError
from raycd.cube import lease as leases
from raycd.cube.lease import Holder, lease
from raycd.cube.store import Store
from raycd.engine import run as runs
from raycd.settings import Storage
from raycd.storage import Access
from tests import servers
from tests.archives import assert_same_cube, cli, snapshot, write_series
from tests.models import Difference
from tests.servers import Fault

JOB = {"block": 48, "align": "none", "engine": "local", "workers": 1, "detector": Difference(100)}


@pytest.fixture(autouse=True)
def quick_heart(monkeypatch):
    monkeypatch.setattr(leases, "BEAT", 0.05)
    monkeypatch.setattr(leases, "SILENCE", 0.5)


@pytest.fixture
def inputs(tmp_path):
    return write_series(tmp_path / "in")


@pytest.fixture
def local(tmp_path):
    return Store.at(str(tmp_path / "out"), Access(Storage()))


@pytest.fixture(params=["disk", "bucket"])
def store(request, local):
    if request.param == "disk":
        return local
    s3 = request.getfixturevalue("s3")
    return Store.at(f"{s3.bucket()}/out", Access(Storage(endpoint=s3.endpoint)))


def leave_claim(store, **about):
    claim = dataclasses.asdict(Holder.here()) | about
    store.put("records/lease/0", json.dumps(claim).encode())


def test_a_second_run_names_the_holder_and_touches_nothing(inputs, local):
    raycd.run(inputs[:3], local.url, align="none")
    with lease(local):
        before = snapshot(Path(local.url, "records/done")), local.get("zarr.json")
        result = cli("run", *inputs, "-o", local.url, "--align", "none")
        with pytest.raises(LeaseError):
            raycd.status(local.url, verify=True)
        assert f"process {os.getpid()} on" in raycd.status(local.url).holder
        assert xr.open_zarr(local.url, consolidated=False).sizes["time"] == 2
    assert result.returncode == 1
    assert f"held by another run: process {os.getpid()} on" in result.stderr
    assert (snapshot(Path(local.url, "records/done")), local.get("zarr.json")) == before
    assert raycd.status(local.url).holder is None


@pytest.mark.parametrize("death", ["ended", "pid reused", "this process"])
def test_a_dead_run_on_get_local_node_is_taken_over_without_waiting(local, monkeypatch, death):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        pass
    pid = {"ended": ended.pid, "pid reused": os.getppid(), "this process": os.getpid()}[death]
    leave_claim(local, pid=pid, started=-100)
    monkeypatch.setattr(leases.time, "sleep", lambda _: pytest.fail("waited"))
    with lease(local) as held:
        held.put("a", b"")


def test_a_run_in_another_container_is_judged_by_its_heartbeat(store, monkeypatch):
    with lease(store):
        monkeypatch.setattr(leases, "_pid_space", lambda: "elsewhere")
        monkeypatch.setattr(leases, "SILENCE", 60)
        with pytest.raises(LeaseError, match="held by another run"), lease(store):
            pass


def test_the_first_command_after_a_remote_death_finishes_the_job(inputs, store):
    leave_claim(store, pid_space="elsewhere", since="2999-01-01 00:00:00 UTC")
    assert raycd.run(inputs, store.url, output_storage=store.access.storage, **JOB).complete
    assert not store.keys("records/lease")


@pytest.mark.parametrize("abandoned", [False, True])
def test_of_several_takers_one_wins(store, abandoned):
    if abandoned:
        leave_claim(store)
    start, end = threading.Barrier(6), threading.Barrier(6)

    def take(_):
        start.wait(60)
        with suppress(LeaseError), lease(store):
            end.wait(60)
            return True
        end.wait(60)
        return False

    with ThreadPoolExecutor(6) as threads:
        assert sum(threads.map(take, range(6))) == 1


def test_a_writer_that_outlives_its_run_cannot_write_or_delete(store, monkeypatch):
    monkeypatch.setattr("raycd.cube.store.TRUSTED", 0)
    with lease(store) as held:
        held.put("a", b"kept")
    with lease(store):
        for late in (lambda: held.put("a", b"late"), lambda: held.delete(["a"])):
            with pytest.raises(LeaseError, match="lost its lease"):
                late()
    assert store.get("a") == b"kept"


@pytest.mark.parametrize("moment", ["before its check", "after its check"])
def test_a_run_that_wakes_after_a_takeover_stops_and_harms_nothing(
    inputs, local, monkeypatch, moment
):
    other, woken = JOB | {"detector": Difference(5), "overwrite": True}, {}
    owner, name = (Store, "put_at") if moment == "before its check" else (Path, "replace")
    original, once = getattr(owner, name), threading.Lock()

    def freeze(self, path, *data):
        if "change/c/1" in str(path) and once.acquire(blocking=False):
            leases._tokens.clear()  # so that this run looks dead
            raycd.run(inputs, local.url, **other)
            woken.update(snapshot(local.url))
        return original(self, path, *data)

    monkeypatch.setattr(owner, name, freeze)
    with pytest.raises(LeaseError, match="lost its lease"):
        raycd.run(inputs, local.url, **JOB)
    assert snapshot(local.url) == woken
    assert_same_cube(raycd.open_cube(local.url), raycd.detect(inputs, **other))


def test_a_cube_that_changes_after_planning_is_planned_again(inputs, local, monkeypatch):
    def after_another_run(store):
        monkeypatch.setattr(runs, "lease", lease)
        raycd.run(inputs[:3], local.url, nodata=float("nan"), **JOB)
        return lease(store)

    monkeypatch.setattr(runs, "lease", after_another_run)
    assert raycd.run(inputs, local.url, nodata=float("nan"), **JOB).blocks_computed == 4


def test_a_bucket_without_conditional_writes_works(inputs, s3, proxy, monkeypatch):
    monkeypatch.setitem(servers._CODES, 501, "NotImplemented")
    proxy.rule = lambda request: Fault(501) if "If-None-Match" in request.headers else None
    storage = {"endpoint": proxy.endpoint}
    assert raycd.run(inputs, f"{s3.bucket()}/out", output_storage=storage, **JOB).complete
    assert any(request.status == 501 for request in proxy.log)


def test_of_two_runs_started_together_on_s3_one_works_and_one_backs_off(inputs, s3, monkeypatch):
    output, storage = f"{s3.bucket()}/out", {"endpoint": s3.endpoint}
    planned, lost, put = threading.Barrier(2), threading.Event(), Store.put

    def together(store):
        planned.wait(60)
        return lease(store)

    def run(_):
        try:
            return raycd.run(inputs, output, output_storage=storage, **JOB).blocks_computed
        except LeaseError:
            lost.set()
            return 0

    monkeypatch.setattr(runs, "lease", together)
    monkeypatch.setattr(Store, "put", lambda *given: lost.wait(60) and put(*given))
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(run, range(2))) == [0, 12]
    assert_same_cube(raycd.open_cube(output, output_storage=storage), raycd.detect(inputs, **JOB))
