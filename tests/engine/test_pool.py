"""The pool of actors, on a real Ray cluster whose nodes come and go."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp
from urllib.request import Request, urlopen

import psutil
import pytest

import raycd
from raycd.core.errors import JobError
from tests.archives import assert_same_cube, write_series
from tests.engine.models import noted
from tests.needs import need


@pytest.fixture(scope="module")
def ray():
    """A head with no room for workers."""
    import ray

    from raycd.execution.ray.embedded import run_embedded

    with run_embedded(0, 0):
        yield ray


def until(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.05)
    raise TimeoutError


@contextmanager
def node(ray, cores, gpus=0, inside=()):
    def alive():
        return {each["NodeID"] for each in ray.nodes() if each["Alive"]}

    before = alive()
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    # As in cluster/local.py, this keeps the node on loopback.
    head = ray.get_runtime_context().gcs_address.replace("127.0.0.1", "0.0.0.0")
    options = [f"--address={head}", "--min-worker-port=0", "--max-worker-port=0"]
    options.append(f"--temp-dir={(folder := mkdtemp())}")  # or it becomes the machine's default Ray
    sizes = [f"--num-cpus={cores}", f"--num-gpus={gpus}", "--object-store-memory=100000000"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    process = psutil.Popen(
        [*inside, *start, *options, *sizes], env=environment, stdout=subprocess.DEVNULL
    )
    try:
        until(lambda: alive() - before or process.poll() is not None)
        assert process.poll() is None
        yield
    finally:
        family = [*process.children(recursive=True), process] if process.is_running() else []
        for each in family:
            with suppress(psutil.NoSuchProcess):
                if each.name() == "raylet":
                    each.terminate()  # it signs off, which spares the head a wait
        until(lambda: alive() <= before)
        for each in family:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def job(folder, **args):
    """The settings of 12 blocks and steps, whose model notes what it does in folder/log."""
    write_series(folder / "in", 2, 96, 128)
    args = {"log": str(folder / "log"), **args}
    detector = {"name": "tests.engine.models:Watched", "args": args}
    return {"detector": detector, "window": 32, "overlap": 0, "block": 32, "align": "none"}


def run(folder, **settings):
    return raycd.run(folder / "in", folder / "out", **settings)


def assert_equals_local(folder):
    expected = raycd.detect(folder / "in", **job(folder / "again"))
    assert_same_cube(raycd.open_cube(folder / "out"), expected)


def test_a_request_that_no_node_meets_is_explained(ray, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        summary = run(tmp_path, gpus_per_worker=1, wait=0, **job(tmp_path))
    assert summary.blocks_failed == 12
    assert "needs 1 cores and 1 GPUs, but no node has that" in summary.failures[0].cause


@pytest.mark.parametrize(("share", "devices"), [(1, ["0", "1"]), (0.5, ["0", "0"])])
def test_each_actor_sees_its_own_gpu_and_no_other(ray, tmp_path, share, devices):
    with node(ray, cores=2, gpus=len(set(devices))):
        summary = run(tmp_path, gpus_per_worker=share, **job(tmp_path, company=2))
    lines = (line.split() for line in (tmp_path / "log").read_text().splitlines())
    seen = {pid: event.removeprefix("sees:") for event, pid in lines if event.startswith("sees")}
    assert (summary.complete, summary.workers) == (True, 2)
    assert sorted(seen.values()) == devices


def test_the_pool_starts_with_one_actor_grows_and_lets_the_idle_go(ray, tmp_path):
    """The first block waits for a second actor, and then for that one to be gone again."""
    settings, log = job(tmp_path, company=2, outlast=True), tmp_path / "log"
    with node(ray, cores=1), ThreadPoolExecutor() as thread:
        running = thread.submit(run, tmp_path, **settings)
        until(lambda: noted(log, "sees"))
        with node(ray, cores=1):
            summary = running.result(timeout=240)
    assert (summary.complete, summary.workers) == (True, 2)
    assert noted(log, "outlasted")
    assert_equals_local(tmp_path)

    port = next(n["MetricsExportPort"] for n in ray.nodes() if n["Alive"])

    def published():
        token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        with urlopen(Request(f"http://127.0.0.1:{port}/metrics", headers=token)) as page:
            lines = page.read().decode().splitlines()
        own = [line for line in lines if line.startswith("ray_raycd") and str(tmp_path) in line]
        done = [line for line in own if 'outcome="computed"' in line and line.endswith(" 12.0")]
        return done and own

    assert any('stage="detect"' in line for line in until(published))


def test_the_block_of_a_frozen_actor_goes_to_another(ray, tmp_path):
    with node(ray, cores=1):
        summary = run(tmp_path, stall=4, **job(tmp_path, freeze=signal.SIGSTOP))
    assert summary.blocks_computed == 12
    assert len(set(noted(tmp_path / "log", "sees"))) == 2
    assert_equals_local(tmp_path)


def test_a_local_path_that_a_node_cannot_see_is_refused_before_any_work(ray, tmp_path):
    private = ["unshare", "--mount", "--map-root-user"]
    need(subprocess.run([*private, "true"]).returncode == 0, "no mount namespaces here")
    hidden, shared = tmp_path / "hidden", tmp_path / "shared"
    settings = job(hidden) and job(shared)
    hide = f'mount -t tmpfs none {shlex.quote(str(hidden))} && exec "$@"'
    with node(ray, cores=1, inside=[*private, "sh", "-c", hide, "sh"]):
        with pytest.raises(JobError, match=r"The input .* cannot see"):
            raycd.run(hidden / "in", shared / "out", **settings)
        with pytest.raises(JobError, match=r"The output .* cannot see"):
            raycd.run(shared / "in", hidden / "out", **settings)
    assert not [*tmp_path.glob("*/out/zarr.json")]


def test_an_output_in_the_uploaded_working_directory_is_refused(ray, tmp_path):
    folder = tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0123"
    with pytest.raises(JobError, match="deleted after the job"):
        run(folder, **job(folder))
