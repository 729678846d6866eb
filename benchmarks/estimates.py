"""What `raycd plan --sample` foretells, and what a run takes.

python -m benchmarks.estimates FOLDER

Synthetic COGs are served from this machine over HTTP, which counts the reads.
"""

from __future__ import annotations

import json
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from dask.system import CPU_COUNT

from benchmarks.imagery import archive
from benchmarks.measure import measure

CASES = {  # dates, side, options
    "default, pair": (2, 3072, []),
    "default, 12 dates": (12, 1024, []),
    "ResNet-18, 3 dates": (3, 2560, ["--align=none", "--detector=benchmarks.models:siamese"]),
}


class Ranges(BaseHTTPRequestHandler):
    sent: list[int] = []  # noqa: RUF012

    def do_GET(self) -> None:
        path, body = Path(sys.argv[1], self.path.lstrip("/")), b""
        size = path.stat().st_size if path.is_file() else 0
        if size and self.command == "GET":
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            with path.open("rb") as file:
                file.seek(first)
                body = file.read(last + 1 - first)
        self.send_response(206 if body else 200 if size else 404)
        self.send_header("Content-Length", str(len(body) or size))
        self.end_headers()
        self.wfile.write(body)
        self.sent.append(len(body))

    do_HEAD = do_GET

    def log_message(self, *_: object) -> None:
        pass


def compare(urls: list[str], options: list[str], output: str) -> dict[str, tuple[float, float]]:
    raycd, job = [sys.executable, "-m", "raycd"], [*urls, "-o", output, "--json", *options]
    plan = json.loads(measure([*raycd, "plan", *job, "--sample"]).stdout)
    Ranges.sent.clear()
    run = measure([*raycd, "run", *job])
    seconds = json.loads(run.stdout)["seconds"]
    sizes = [path.stat().st_size for path in Path(output).rglob("*") if path.is_file()]
    return {
        "seconds": (plan["sample"]["hours"] * 3600, seconds["total"] - seconds["plan"]),
        "seconds, against CPU time": (plan["sample"]["hours"] * 3600, run.cpu_seconds / CPU_COUNT),
        "MB read": (plan["bytes_to_read"] / 1e6, sum(Ranges.sent) / 1e6),
        "reads": (plan["read_requests"], len(Ranges.sent)),
        "MB stored": (plan["sample"]["bytes_stored"] / 1e6, sum(sizes) / 1e6),
        "writes": (plan["write_requests"], len(sizes)),
        "GB of memory": (plan["workers"] * plan["memory_per_worker"] / 1e9, run.gigabytes),
    }


if __name__ == "__main__":
    folder, server = Path(sys.argv[1]), ThreadingHTTPServer(("127.0.0.1", 0), Ranges)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name, (dates, side, options) in CASES.items():
        paths = archive(folder, dates, side, 3, "uint16")
        urls = [f"http://127.0.0.1:{server.server_port}/{p.relative_to(folder)}" for p in paths]
        with tempfile.TemporaryDirectory() as output:
            found = compare(urls, options, output)
        figures = (f"{what} {told:.4g} / {real:.4g}" for what, (told, real) in found.items())
        print(f"{name}: {', '.join(figures)}", flush=True)
