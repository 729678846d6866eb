import os
import sys
from pathlib import Path

import geopandas
import nbformat
from nbclient import NotebookClient

from tests.archives import ROOT


def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    NotebookClient(notebook, timeout=240).execute(cwd=tmp_path)

    folder = tmp_path / "raycd-example"
    assert geopandas.read_file(folder / "changes.gpkg").area_m2.min() >= 2000
    assert "summary" in (folder / "collection.json").read_text()
    assert (folder / "report.html").exists()
