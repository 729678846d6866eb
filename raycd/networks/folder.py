"""A model folder: a trained network's weights, what it needs of the imagery, and its card."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, Literal

import safetensors.torch

from raycd import hub
from raycd.core.errors import JobError
from raycd.core.urls import redact_urls
from raycd.cube.store import LEASE, PARTIAL, Store
from raycd.detectors.models import Factory, blamed
from raycd.networks.about import About
from raycd.networks.choose import BUILT_IN, REFINER, build
from raycd.networks.own import Own
from raycd.networks.protocol import Learner
from raycd.storage import Access

CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"

type Use = Literal["detector", "refiner", "training"]


@dataclass(frozen=True)
class Saved:
    """All of a model folder, in memory, so that a worker need not reach the folder."""

    name: str
    about: About  # a file.py is named by its whole address, so that it can be saved again
    weights: bytes = field(repr=False)
    code: bytes | None = field(default=None, repr=False)  # of that file

    def network(self, options: Mapping[str, Any] = {}) -> Any:
        """A new Network or refiner in eval mode, with `options` on top of the saved ones."""
        about, options = self.about, {**self.about.options, **options}
        if self.code is None:
            network = build(about.model, options, len(about.bands), pretrained=False)
        else:
            factory = Factory(PurePath(about.model).name, options, Path.cwd(), self.code)
            network = Own.of(factory)
        fact = f"The weights of {self.name} do not fit its {CONFIG}"
        with blamed(fact, "Copy the folder again."):
            network.load_state_dict(safetensors.torch.load(self.weights))
        return network.eval()


def save(
    store: Store, network: Learner, about: About, card: str, code: bytes | None = None
) -> None:
    """`code` is the file of a file.py:callable. Until the config is written, this is no model."""
    # Copies, since safetensors refuses weights that share their memory.
    state = {key: value.cpu().contiguous().clone() for key, value in network.state_dict().items()}
    files = {WEIGHTS: safetensors.torch.save(state), CARD: card.encode()}
    if file := _code_file(about):
        files[PurePath(file).name] = Path(file).read_bytes() if code is None else code
        about = about.model_copy(update={"model": PurePath(about.model).name})
    files[CONFIG] = f"{about.model_dump_json(indent=2)}\n".encode()
    store.delete([CONFIG])
    for name, content in files.items():
        store.put(name, content)
    if not store.claim:  # a lease is still being written through those folders
        tidy(store)


def tidy(store: Store) -> None:
    """Remove the folders that writing to a disk leaves behind, if they are empty."""
    for name in (PARTIAL, LEASE, "records") if store.is_local else ():
        with suppress(OSError):
            Path(store.root, name).rmdir()


def is_model(name: str, access: Access) -> bool:
    """Whether `name` is a folder with a config, or can only be meant as a Hugging Face id."""
    return hub.is_id(name, CONFIG) or Store.at(name, access).exists(CONFIG)


def read(name: str, access: Access, trust_code: bool = False, use: Use = "detector") -> Saved:
    """`name` is a local folder, a bucket URL or a Hugging Face id."""
    on_hub, label = hub.is_id(name, CONFIG), redact_urls(name).rstrip("/")
    store = Store.at(str(_download(name, CONFIG).parent) if on_hub else name, access)
    config = store.get(CONFIG)
    if config is None:
        raise JobError(
            f"{label} is no model folder, as there is no {label}/{CONFIG}. "
            "Check the path, and that its training has finished."
        )
    about = About.parse(config, f"{label}/{CONFIG}")
    _check_use(label, about.model, use)
    if about.model not in BUILT_IN:
        _check_code(label, about.model, trusted=trust_code or (store.is_local and not on_hub))

    def fetch(file: str) -> bytes:
        if on_hub:  # from the config's commit, whatever was pushed since
            return _download(name, file, PurePath(store.root).name).read_bytes()
        return _needed(store, file)

    weights = fetch(WEIGHTS)
    with blamed(f"{label}/{WEIGHTS} is cut short or damaged", "Copy the folder again."):
        safetensors.deserialize(weights)
    if not (file := _code_file(about)):
        return Saved(label, about, weights)
    place = store.root if store.is_local else store.url.rstrip("/")
    about = about.model_copy(update={"model": f"{place}/{PurePath(about.model).name}"})
    return Saved(label, about, weights, fetch(PurePath(file).name))


def _check_use(label: str, model: str, use: Use) -> None:
    if use == "detector" and model == REFINER:
        raise JobError(
            f"{label} holds a refiner, which aligns images and detects no change. "
            f"Give it as align: {{name: match, refiner: {label}}}."
        )
    if use == "refiner" and model != REFINER:
        raise JobError(
            f"{label} holds a detector ({model}), not a refiner. "
            "Give it as the detector, and train a refiner with model: refiner."
        )


def _check_code(label: str, model: str, trusted: bool) -> None:
    if ":" not in model:
        raise JobError(f"{label} holds a {model!r}, which this raycd does not know. Upgrade raycd.")
    if not trusted:
        raise JobError(
            f"{label} runs the code {model}, and is not on a local disk. If you trust its author, "
            "give the detector args: {trust_code: true}, or copy the folder to a disk."
        )


def _code_file(about: About) -> str | None:
    place = about.model.rpartition(":")[0]
    return place if place.endswith(".py") else None


def _needed(store: Store, file: str) -> bytes:
    content = store.get(file)
    if content is None:
        raise JobError(f"{redact_urls(store.url)} has no {file}. Copy the whole folder again.")
    return content


def _download(repository: str, file: str, commit: str | None = None) -> Path:
    try:
        return hub.fetch(repository, file, commit)
    except Exception as error:  # the hub's errors have no narrower base
        raise JobError(
            f"There is no folder {repository} here, and no {file} of a Hugging Face model of that "
            f"name could be had. Check the path, or run `hf download {repository}` if it is an id."
        ) from error
