"""The files for real clouds, against their schemas and against being open to the world."""

import json
import os
import re
import shlex
import subprocess
import sys
from importlib import resources
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from tests.archives import ROOT, write_series

CLUSTER = ROOT / "cluster"
BIN = Path(sys.executable).parent
KUBERNETES = "1.34"


def manifest(kind):
    files = (CLUSTER / "kubernetes").iterdir()
    documents = (each for file in files for each in yaml.safe_load_all(file.read_text()))
    return next(document for document in documents if document["kind"] == kind)


@pytest.fixture
def aws():
    return yaml.safe_load((CLUSTER / "aws.yaml").read_text())


@pytest.fixture(params=["RayJob", "RayCluster"])
def ray_cluster(request):
    spec = manifest(request.param)["spec"]
    return spec.get("rayClusterSpec", spec)


def test_the_aws_file_fits_rays_schema(aws):
    schema = resources.files("ray") / "autoscaler/ray-schema.json"
    jsonschema.validate(aws, json.loads(schema.read_text()))


def test_aws_has_spot_gpu_workers_and_a_closed_head(aws):
    head, gpu = (aws["available_node_types"][name] for name in ("head", "gpu"))
    assert gpu["resources"]["GPU"] == 1
    assert gpu["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert "InstanceMarketOptions" not in head["node_config"]
    assert head["node_config"]["SecurityGroupIds"] == gpu["node_config"]["SecurityGroupIds"]
    assert aws["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in aws["head_start_ray_commands"][0]


def test_ray_knows_the_options_of_the_aws_start_commands(aws):
    from ray.scripts.scripts import start

    for line in aws["head_start_ray_commands"] + aws["worker_start_ray_commands"]:
        start.make_context("start", shlex.split(line)[2:])


def test_the_pods_fit_the_schema_of_kubernetes(ray_cluster):
    for group in (ray_cluster["headGroupSpec"], *ray_cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}} | group["template"]
        kubernetes_validate.validate(pod, KUBERNETES, strict=True)


def test_kuberay_asks_for_a_token_and_stays_inside_kubernetes(ray_cluster):
    assert ray_cluster["authOptions"]["mode"] == "token"
    assert ray_cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert not re.search("hostNetwork|hostPort|Ingress", json.dumps(ray_cluster))
    assert f"ray=={ray_cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_schedule_fits_its_schema_and_never_overlaps():
    schedule = manifest("CronJob")
    kubernetes_validate.validate(schedule, KUBERNETES, strict=True)
    assert schedule["spec"]["concurrencyPolicy"] == "Forbid"
    assert "--no-wait" not in json.dumps(schedule)


def test_the_dockerfile_passes_hadolint_and_copies_only_what_is_sent():
    dockerfile = CLUSTER / "Dockerfile"
    result = subprocess.run([BIN / "hadolint", dockerfile], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    copies = re.findall(r"^COPY (?:--\S+ )*(.*) \S+$", dockerfile.read_text(), re.MULTILINE)
    sent = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(" ".join(copies).split()) == sorted(sent)
    assert all((ROOT / name).exists() for name in sent)


def test_the_cron_line_runs_the_nightly_job(tmp_path):
    write_series(tmp_path / "scenes", 2)
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/nightly.yaml").write_text("{inputs: ../scenes, output: ../change.zarr}")
    (tmp_path / ".venv").symlink_to(BIN.parent)
    command = (CLUSTER / "crontab").read_text().splitlines()[-1].split(maxsplit=5)[5]
    environment = {"PATH": os.defpath, "HOME": str(tmp_path), "RAYCD": str(tmp_path)}

    result = subprocess.run(["sh", "-c", command], env=environment)
    assert result.returncode == 0, (tmp_path / "raycd-nightly.log").read_text()
    assert (tmp_path / "change.zarr/zarr.json").exists()
