"""A job through Ray's Jobs API, on a head and worker nodes that cluster/local.py starts."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

import raycd
from tests.archives import ROOT, assert_same_cube, weathered
from tests.servers import Fault


class Cluster:
    def __init__(self, folder, home):
        self.folder, self.home = folder, home

    def environment(self, **more):
        quick = {"RAY_health_check_period_ms": "500"}  # a lost node is noticed in seconds
        return os.environ | {"HOME": str(self.home)} | quick | more

    def script(self, *arguments, name=""):
        """The nodes that this starts put `name` into each request to S3."""
        command = [sys.executable, ROOT / "cluster/local.py", *arguments, "--folder", self.folder]
        environment = self.environment(AWS_SDK_UA_APP_ID=name)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    def do(self, *arguments, name=""):
        result = self.script(*arguments, name=name)
        logs = "".join(log.read_text() for log in self.folder.glob("*.log"))
        assert result.returncode == 0, result.stderr + logs
        return result.stdout

    def processes(self):
        ids = [int(record.read_text().split()[0]) for record in self.folder.glob("*.pid")]
        nodes = [psutil.Process(pid) for pid in ids]
        return [each for node in nodes for each in (node, *node.children(recursive=True))]


class Gate:
    """Lets the first chunks through, then refuses all until the node "added" brings one."""

    def __init__(self, proxy):
        self.passed, self.refused, self.open = 0, set(), False
        self.opening = threading.Condition(proxy.lock)  # which the proxy holds when it asks

    def __call__(self, request):
        if request.method != "PUT" or "/change/c/" not in request.path:
            return None
        node = re.search(r"app/(\w+)", request.headers["User-Agent"])[1]
        if node == "added":
            self.open = True
            self.opening.notify_all()
        if self.open or self.passed < 6:
            self.passed += 1
            return None
        self.refused.add(node)
        # Refused at once, a node would pause ever longer, and sleep on after the gate has opened.
        self.opening.wait(20)
        return Fault(503)


@pytest.fixture
def cluster(tmp_path):
    (tmp_path / "home").mkdir()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for Ray's sockets
        cluster = Cluster(Path(folder), tmp_path / "home")
        yield cluster
        cluster.do("stop")


def listening(processes):
    ids = {process.pid for process in processes}
    sockets = (each for each in psutil.net_connections() if each.pid in ids)
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def test_a_submitted_job_outlives_a_node_and_uses_a_new_one(cluster, s3, proxy, tmp_path):
    printed = cluster.do("start", "--nodes=1", name="killed")
    cluster.do("add", name="kept")

    stack = weathered(3, 4, 128, 128, bands=3).assign_coords(band=["red", "green", "blue"])
    stack.to_dataset(name="reflectance").to_zarr(tmp_path / "stack.zarr", consolidated=False)
    bucket = s3.bucket()
    s3.fs.put(str(tmp_path / "stack.zarr"), f"{bucket}/stack.zarr", recursive=True)
    file = shutil.copytree(ROOT / "jobs", tmp_path / "jobs") / "custom-model.yaml"
    job = yaml.safe_load(file.read_text().replace("s3://my-bucket", bucket))
    job |= {"window": 32, "overlap": 8, "block": 32}

    file.write_text(json.dumps(job | {"inputs": "../stack.zarr", "engine": "local"}))
    raycd.run(file, tmp_path / "local.zarr")

    job["detector"]["name"] = "models.ratio:LogRatio"  # so only --working-dir can deliver it
    job["input_storage"] = job["output_storage"] = {"endpoint": proxy.endpoint}
    file.write_text(json.dumps(job | {"retries": 100}))
    proxy.rule = gate = Gate(proxy)

    submit = shlex.split(printed.replace(str(ROOT / "jobs"), str(file.parent)))
    log = tmp_path / "log"
    with log.open("w") as output:
        client = subprocess.Popen(submit, env=cluster.environment(), stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 300
        while gate.refused != {"killed", "kept"}:  # then both nodes have work in flight
            assert client.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        processes = cluster.processes()
        assert listening(processes) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        cluster.do("kill", "1")
        cluster.do("add", name="added")
        assert client.wait(timeout=300) == 0, log.read_text()
    finally:
        client.kill()

    assert gate.open
    cube = raycd.open_cube(job["output"], output_storage={"endpoint": s3.endpoint})
    assert_same_cube(cube, raycd.open_cube(tmp_path / "local.zarr"))
    assert np.isin([0, 1], cube.change).all()

    cluster.do("stop")
    _, left = psutil.wait_procs(processes, timeout=5)
    assert not [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    assert not list(cluster.home.iterdir())


def test_stop_spares_a_process_that_only_has_the_id_of_a_node(cluster):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        (cluster.folder / "1.pid").write_text(f"{stranger.pid} {time.time() - 3600}")
        cluster.do("stop")
        assert stranger.poll() is None


def test_start_refuses_a_folder_that_holds_other_files(cluster):
    (cluster.folder / "token").write_text("mine")
    assert "holds other files" in cluster.script("start").stderr
    assert (cluster.folder / "token").read_text() == "mine"
