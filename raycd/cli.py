"""The command line. Its options are the job model's settings."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import inspect
import json
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from raycd import api
from raycd.core.errors import JobError, RaycdError
from raycd.core.urls import redact_urls
from raycd.job import ALIGN_SETTINGS, EXPORT_SETTINGS, Job
from raycd.products.request import OPTIONS, Export
from raycd.settings import Settings
from raycd.training.config import Config
from raycd.training.request import SETTINGS as EVALUATE_SETTINGS
from raycd.training.request import Request

app = typer.Typer(
    help="Change detection over imagery archives of any size.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
log = logging.getLogger("raycd")

SAMPLES = 3
REPEATABLE = ("bands", "exclude", "scenes", "validation", "status", "assets", "exports", "inputs")
JOB_SETTINGS = [name for name in Job.model_fields if name != "inputs"]
Inputs = Annotated[
    list[str],
    typer.Argument(metavar="JOB.yaml | INPUT...", help=Job.model_fields["inputs"].description),
]
Cube = Annotated[str, typer.Argument(metavar="OUT | JOB.yaml", help="A cube, or its job.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.CRITICAL, handlers=[_Stderr()])
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Importing torch makes a million objects. Searching them for cycles, again and again and
    # once more at the exit, would be a good part of a short run.
    gc.set_threshold(200_000)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages save torch a tenth of its time
    atexit.register(_leave_objects_be)  # it runs after the hooks of all that a job imports
    app(prog_name="raycd")


def _leave_objects_be() -> None:
    gc.freeze()
    if "triton" in sys.modules:  # as its last act, it would report each of them as a leak
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("raycd"):
            print(self.format(record), file=sys.stderr)  # looked up anew, as the bar replaces it


def _with_settings(
    *names: str, model: type[Settings] = Request
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command an option for each setting. They arrive as text, for the job to validate."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command, eval_str=True)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters = [*own, *(_option(name, model) for name in names)]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _option(name: str, model: type[Settings]) -> inspect.Parameter:
    setting, flag = model.model_fields[name], "--" + name.replace("_", "-")
    flags = [flag, "-o"] if name == "output" else [flag]
    is_flag = setting.annotation is bool and setting.default is False
    plain = isinstance(setting.default, str | int) and not is_flag
    default = f"  [default: {setting.default}]" if plain else ""
    option = typer.Option(
        *flags, help=f"{setting.description or 'As in a job.'}{default}", metavar="VALUE"
    )
    kind = bool if is_flag else list[str] if name in REPEATABLE else str
    annotation: Any = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _values(options: dict[str, Any]) -> dict[str, Any]:
    """Mappings and lists may be written in YAML, and a repeated option makes a list."""
    from raycd.jobfile import parse

    texts = {
        name: ",".join(value) if isinstance(value, list) and name != "inputs" else value
        for name, value in options.items()
        if value
    }
    return {
        name: parse(text, f"--{name}")
        if isinstance(text, str) and text.startswith(("{", "["))
        else text
        for name, text in texts.items()
    }


def _print_redacted(text: str) -> None:
    print(redact_urls(text))


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    """Keep stdout for the result, and show our own errors without a traceback."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except RaycdError as error:
        log.error("%s", error)
        raise typer.Exit(2 if isinstance(error, JobError) else 1) from None
    except KeyboardInterrupt:
        log.error("Stopped. Run the same command again to go on from here.")
        raise typer.Exit(1) from None


@app.callback(invoke_without_command=True)
def _version(
    asked: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if asked:
        from importlib.metadata import version

        print(f"raycd {version('raycd')}")
        raise typer.Exit


@app.command()
@_with_settings(*JOB_SETTINGS)
def run(inputs: Inputs, as_json: AsJson = False, **options: Any) -> None:
    """Compute a change cube, or what is still missing of it."""
    from raycd import display

    with _plainly():
        summary = api.run(inputs, **_values(options))
    _print_redacted(
        json.dumps(dataclasses.asdict(summary)) if as_json else display.summary(summary)
    )
    raise typer.Exit(0 if summary.complete else 1)


@app.command()
@_with_settings(*JOB_SETTINGS)
def plan(
    inputs: Inputs,
    as_json: AsJson = False,
    sample: Annotated[
        bool, typer.Option("--sample", help="Time a few real blocks, and estimate the hours.")
    ] = False,
    samples: Annotated[
        int | None, typer.Option(min=1, help=f"As --sample, with this many and not {SAMPLES}.")
    ] = None,
    **options: Any,
) -> None:
    """Show what run would do, and do none of it."""
    from raycd import display
    from raycd.jobfile import find_job_file, make_job

    with _plainly():
        job = make_job(inputs, _values(options))  # an invalid job fails before the slow imports
        from raycd.engine.outline import outline
        from raycd.engine.plan import make_plan
        from raycd.products.targets import check_targets

        if job.exports and job.output:
            check_targets(job, find_job_file(inputs))
        planned = make_plan(job)
        facts = outline(planned, samples or SAMPLES * sample)
    _print_redacted(json.dumps(facts) if as_json else display.plan(facts))


@app.command()
def status(
    output: Cube,
    verify: Annotated[bool, typer.Option("--verify", help="Read every chunk back.")] = False,
    output_storage: Annotated[str | None, typer.Option(help="As for run.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is done, what is left, and what failed and why."""
    from raycd import display

    with _plainly():
        found = api.status(output, verify=verify, **_values({"output_storage": output_storage}))
    _print_redacted(json.dumps(dataclasses.asdict(found)) if as_json else display.status(found))
    raise typer.Exit(0 if found.complete else 1)


@app.command()
@_with_settings(*ALIGN_SETTINGS)
def align(
    reference: Annotated[str, typer.Argument(help="The image whose grid and geometry are kept.")],
    moving: Annotated[str, typer.Argument(help="The image to move onto it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The GeoTIFF to write.")],
    frames: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the frames and the flow as pictures.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those files.")] = False,
    **options: Any,
) -> None:
    """Co-register one image of any size."""
    from raycd import display
    from raycd.engine.registration.frames import Frames
    from raycd.engine.registration.geotiff import check_target, write_geotiff
    from raycd.engine.registration.pair import Registration

    with _plainly():
        check_target(output, overwrite)
        pictures = Frames(frames, overwrite) if frames else None
        registration = Registration.find(reference, moving, _values(options), pictures)
        write_geotiff(registration, output)
    _print_redacted(f"{output}: {display.moved(registration.moved)}")


@app.command()
@_with_settings(*EXPORT_SETTINGS)
@_with_settings(*(name for name in Export.model_fields if name != "path"), model=Export)
def export(
    cube: Cube,
    path: Annotated[
        str,
        typer.Argument(
            metavar="DEST",
            help=".gpkg, .parquet or .geojson (polygons), .tif (COG), .json (STAC), .csv (totals)",
        ),
    ],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write dated polygons, COGs, STAC or zonal totals."""
    from raycd import display

    with _plainly():
        written = api.export(cube, path, **_values(options))
    _print_redacted(
        json.dumps(dataclasses.asdict(written)) if as_json else display.exported(written)
    )


@app.command()
@_with_settings(*EXPORT_SETTINGS)
@_with_settings(*OPTIONS["report"], "allow_incomplete", "overwrite", "storage", model=Export)
def report(
    cube: Cube,
    output: Annotated[str, typer.Option("--output", "-o", help="The page.")] = "report.html",
    **options: Any,
) -> None:
    """Write one page to look at, which needs no network."""
    from raycd import display

    with _plainly():
        written = api.report(cube, output, **_values(options))
    _print_redacted(display.exported(written))


@app.command()
@_with_settings(*EVALUATE_SETTINGS)
def evaluate(
    dataset: Annotated[str, typer.Argument(help="A folder of labelled pairs, or a cube.")],
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Score a detector on labelled pairs, or a cube against --labels."""
    from raycd import display

    with _plainly():
        scores = api.evaluate(dataset, **_values(options))
    _print_redacted(
        json.dumps(dataclasses.asdict(scores)) if as_json else display.evaluation(scores)
    )


@app.command()
@_with_settings(*Config.model_fields, model=Config)
def train(
    config: Annotated[Path | None, typer.Argument(metavar="[CONFIG.yaml]")] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Train a detector or a refiner, and write its folder."""
    with _plainly():
        trained = api.train(config, **_values(options))
    from raycd.training.card import told

    _print_redacted(json.dumps(dataclasses.asdict(trained)) if as_json else told(trained))


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]")] = Path("raycd-demo"),
) -> None:
    """Run a synthetic archive on Ray, and write its report."""
    from raycd.demo import demo

    stdout = sys.stdout
    with _plainly(), contextlib.redirect_stdout(stdout):
        raise typer.Exit(demo(folder))
