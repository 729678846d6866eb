"""A Ray cluster of several nodes on this machine, on loopback alone.

Run it with the Python that has raycd installed.
"""

from __future__ import annotations

import os
import secrets
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import psutil
import typer

HOST = "127.0.0.1"
BIN = Path(sys.executable).parent
RAY = str(BIN / "ray")
JOBS = Path(__file__).resolve().parents[1] / "jobs"
# Short, because Ray's sockets lie in it and their paths may have about 100 characters.
FOLDER = Path("/tmp", f"raycd-cluster-{os.getuid()}")
PATIENCE = 300  # seconds for a node to start

Folder = Annotated[Path, typer.Option(resolve_path=True, help="For the token, state and logs.")]
Cpus = Annotated[int, typer.Option(min=1, help="Cores of each worker node.")]
Gpus = Annotated[int, typer.Option(min=0, help="GPUs that each worker node declares, real or not.")]

app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@dataclass(frozen=True)
class Node:
    """One `ray start` and all that it started. Number 0 is the head."""

    folder: Path
    number: int

    @property
    def log(self) -> Path:
        return self.folder / f"{self.number}.log"

    @property
    def record(self) -> Path:
        return self.folder / f"{self.number}.pid"

    def launch(self, *options: str) -> None:
        command = [
            RAY, "start", "--block", f"--temp-dir={self.folder / str(self.number)}",
            f"--object-store-memory={2**28}",  # pixels do not pass through it
            # The nodes share one address, so each takes whatever ports are free.
            "--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0",
            *options,
        ]  # fmt: skip
        with self.log.open("w") as log:
            process = psutil.Popen(
                command, cwd=self.folder, env=self.environment(), start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip
        self.record.write_text(f"{process.pid} {process.create_time()}")

    def environment(self) -> dict[str, str]:
        other_cluster = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN")
        return {name: value for name, value in os.environ.items() if name not in other_cluster} | {
            "HOME": str(self.folder),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or the head reports that statistics are off
            # On Linux too, 0 keeps a head on loopback, and a worker node needs 1 to join.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if self.number else "0",
        }

    def process(self) -> psutil.Process | None:
        """The start time tells it from a later process that got the same id."""
        with suppress(FileNotFoundError, psutil.NoSuchProcess):
            pid, started = self.record.read_text().split()
            process = psutil.Process(int(pid))
            same = abs(process.create_time() - float(started)) < 2  # the clock may be corrected
            if same and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def wait(self) -> None:
        deadline = time.monotonic() + PATIENCE
        while "Ray runtime started" not in self.log.read_text():
            if not self.process() or time.monotonic() > deadline:
                self.kill()
                sys.exit(f"Node {self.number} did not start. See {self.log}.")
            time.sleep(0.1)

    def kill(self) -> None:
        if parent := self.process():
            for process in (parent, *parent.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@app.command()
def start(
    nodes: Annotated[int, typer.Option(min=0, help="Worker nodes, besides the head.")] = 2,
    cpus: Cpus = 1,
    gpus: Gpus = 0,
    folder: Folder = FOLDER,
) -> None:
    """Start a head and its worker nodes, and print the command that submits a job."""
    if any(node.process() for node in recorded(folder)):
        sys.exit(f"A cluster is running in {folder}. Stop it, or give another --folder.")
    prepare(folder)
    port, dashboard, client = free_ports(3)
    # A worker node listens on the address that it reaches the head from. Told 127.0.0.1, Ray would
    # put the machine's network address in its place. As a destination, 0.0.0.0 is loopback too.
    (folder / "address").write_text(f"0.0.0.0:{port}")
    try:
        head = Node(folder, 0)
        head.launch(
            "--head", f"--port={port}", "--num-cpus=0", "--num-gpus=0", "--disable-usage-stats",
            "--include-dashboard=true", f"--dashboard-host={HOST}", f"--dashboard-port={dashboard}",
            f"--ray-client-server-port={client}", "--no-monitor",
        )  # fmt: skip
        head.wait()
        add(nodes, cpus, gpus, folder)
    except BaseException:
        stop(folder)
        raise
    submit = [
        "env", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN_PATH={folder / 'token'}",
        RAY, "job", "submit", f"--address=http://{HOST}:{dashboard}",
        f"--working-dir={JOBS}", "--", "raycd", "run", "custom-model.yaml",
    ]  # fmt: skip
    print("Submit with this, after putting in your own folder and job:", file=sys.stderr)
    print(shlex.join(submit))


@app.command()
def add(
    nodes: Annotated[int, typer.Option(min=1, help="How many.")] = 1,
    cpus: Cpus = 1,
    gpus: Gpus = 0,
    folder: Folder = FOLDER,
) -> None:
    """Add worker nodes, as an autoscaler would."""
    if not Node(folder, 0).process():
        sys.exit(f"No cluster is running in {folder}. Start one first.")
    address, first = (folder / "address").read_text(), len(recorded(folder))
    added = [Node(folder, number) for number in range(first, first + nodes)]
    for node in added:
        node.launch(f"--address={address}", f"--num-cpus={cpus}", f"--num-gpus={gpus}")
    for node in added:
        node.wait()
        print(f"Node {node.number} has joined.", file=sys.stderr)


@app.command()
def kill(number: int, folder: Folder = FOLDER) -> None:
    """End one node without warning, as when a spot instance is taken back."""
    node = Node(folder, number)
    if not node.process():
        sys.exit(f"Node {number} is not running in {folder}. Worker nodes count from 1.")
    node.kill()


@app.command()
def stop(folder: Folder = FOLDER) -> None:
    """End this cluster's processes and no others. The logs stay."""
    for node in recorded(folder):
        node.kill()


def recorded(folder: Path) -> list[Node]:
    return [Node(folder, int(record.stem)) for record in folder.glob("[0-9]*.pid")]


def prepare(folder: Path) -> None:
    """Make `folder` the nodes' home, with a new token."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()) and not (folder / "ray_bootstrap_config.yaml").exists():
        sys.exit(f"{folder} holds other files. Give a new or empty --folder.")
    folder.chmod(0o700)
    # Unless its home has this file, a head asks cloud metadata services where it is, even with
    # usage statistics off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    (folder / "token").write_text(secrets.token_hex(32))
    for node in recorded(folder):
        node.record.unlink()
    for name in (".aws", ".cache"):  # jobs still find the user's credentials and models
        if (Path.home() / name).exists() and not (folder / name).is_symlink():
            (folder / name).symlink_to(Path.home() / name)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


if __name__ == "__main__":
    app()
