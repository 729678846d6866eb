"""The Ray runner, on a real embedded Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

import raycd
from tests.archives import ROOT, assert_same_cube, command, weathered, write_series
from tests.engine.models import Wide, noted
from tests.needs import need


def logged_job(folder, pause=0.0):
    """The command of a job of 12 blocks and steps, its settings, and the model's log."""
    write_series(folder / "in", 4, 64, 64)
    log = folder / "log"
    detector = {"name": "tests.engine.models:Logged", "args": {"log": str(log), "pause": pause}}
    job = {"detector": detector, "window": 32, "overlap": 0, "block": 32}
    (folder / "job.yaml").write_text(json.dumps({"inputs": "in", "output": "out", **job}))
    return (
        command("run", folder / "job.yaml", "--engine", "ray", "--workers", 2, "--json"),
        job,
        log,
    )


def start(arguments):
    pipe = subprocess.PIPE
    # Tests that run in a shell's background ignore SIGINT, and the command would inherit that.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(arguments, cwd=ROOT, stdout=pipe, stderr=pipe, text=True)
    finally:
        signal.signal(signal.SIGINT, inherited)


def wait_until(condition, process):
    for _ in range(6000):
        if condition():
            return
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)
    raise TimeoutError


def test_ray_gives_the_cube_that_dask_gives_for_data_and_a_model_in_memory(tmp_path):
    class DefinedHere(Wide):
        pass

    stack = weathered(1, 5, 70, 50)
    job = {"detector": DefinedHere(), "window": 24, "overlap": 8}
    summary = raycd.run(stack, tmp_path, engine="ray", block=32, **job)

    assert (summary.engine, summary.blocks_computed) == ("ray", 24)
    assert_same_cube(raycd.open_cube(tmp_path), raycd.detect(stack, **job))
    assert not sys.modules["ray"].is_initialized()
    assert "RAY_AUTH_TOKEN" not in os.environ


def test_actors_load_the_model_once_and_a_killed_one_is_replaced(tmp_path):
    arguments, job, log = logged_job(tmp_path, pause=0.6)
    process = start(arguments)
    wait_until(lambda: len(noted(log, "encode")) >= 5, process)
    victim = noted(log, "encode")[0]
    assert victim in [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    os.kill(victim, signal.SIGKILL)
    stdout, stderr = process.communicate(timeout=120)

    assert process.returncode == 0, stderr
    assert json.loads(stdout)["blocks_computed"] == 12
    loads = noted(log, "load")
    assert len(loads) == len(set(loads)) >= 3
    assert len(noted(log, "encode")) <= 16 + 3
    job["detector"]["args"]["pause"] = 0
    assert_same_cube(raycd.open_cube(tmp_path / "out"), raycd.detect(tmp_path / "in", **job))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_loses_no_finished_work(tmp_path, stop):
    arguments, _, log = logged_job(tmp_path, pause=0.6)
    process = start(arguments)
    wait_until(lambda: len(noted(log, "encode")) >= 7, process)
    children = psutil.Process(process.pid).children(recursive=True)
    if stop == signal.SIGKILL:  # Ray's two agents, which do no work, take a minute to notice
        children = [child for child in children if "Agent" not in child.name()]
    process.send_signal(stop)
    _, stderr = process.communicate(timeout=60)

    _, alive = psutil.wait_procs(children, timeout=20)
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    if stop != signal.SIGKILL:
        assert process.returncode == 1
        assert "Run the same command again" in stderr
        assert "Traceback" not in stderr
    done = raycd.status(tmp_path / "out").blocks_done
    summary = raycd.run(tmp_path / "job.yaml", engine="local")
    assert 0 < done == summary.blocks_skipped < 12
    assert summary.complete


def test_embedded_ray_listens_on_loopback_and_talks_to_nobody(tmp_path):
    """Promise 7, traced with none of the tests' own precautions, where no packet can leave."""
    need(shutil.which("strace") and shutil.which("ip"), "install strace and iproute2")
    isolate = ["unshare", "--net", "--map-root-user"]
    need(subprocess.run([*isolate, "true"]).returncode == 0, "no network namespaces here")
    write_series(tmp_path / "in", 2)
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    calls = "trace=bind,connect,sendto,sendmsg,sendmmsg"
    traced = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-o", trace]
    job = command("run", tmp_path / "in", "-o", tmp_path / "out", "--engine", "ray")
    result = subprocess.run(
        [*isolate, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *traced, *job],
        env={"PATH": os.environ["PATH"], "HOME": str(home)},
        capture_output=True,
        text=True,
        timeout=240,
    )

    assert result.returncode == 0, result.stderr
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in trace.read_text()
    assert not (home / ".ray").exists()


def test_one_process_can_embed_ray_and_then_use_a_ray_of_its_own(tmp_path):
    import ray

    from raycd.execution.ray.embedded import run_embedded

    files = write_series(tmp_path / "in", 2)
    assert raycd.run(files, tmp_path / "first", engine="ray").complete
    with run_embedded(2, 0):  # as ray.init does, but safe to run anywhere
        assert raycd.run(files, tmp_path / "second").engine == "ray"
        assert ray.is_initialized()
    assert_same_cube(raycd.open_cube(tmp_path / "first"), raycd.open_cube(tmp_path / "second"))
