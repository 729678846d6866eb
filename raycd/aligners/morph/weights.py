"""The files of a Stable Diffusion 1.x or 2.x pipeline, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from raycd import hub
from raycd.aligners.checkpoints import sha256
from raycd.aligners.morph.quiet import quiet
from raycd.core.errors import JobError
from raycd.detectors.identity import digest

INDEX = "model_index.json"
CONFIGS = {
    "unet": "unet/config.json",
    "vae": "vae/config.json",
    "text_encoder": "text_encoder/config.json",
    "scheduler": "scheduler/scheduler_config.json",
}
_CLASSES = {"unet": "UNet2DConditionModel", "vae": "AutoencoderKL", "text_encoder": "CLIPTextModel"}
_STEMS = dict.fromkeys(_CLASSES, "diffusion_pytorch_model") | {"text_encoder": "model"}
_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json")
_VOCABULARIES = (("vocab.json", "merges.txt"), ("tokenizer.json",))
_CONDITIONS = ("addition_embed_type", "class_embed_type", "num_class_embeds", "time_cond_proj_dim")
_ANOTHER = "Give the folder or hub id of a text-to-image Stable Diffusion 1.x or 2.x."

type Lookup = Callable[[str], Path | None]  # from a file's name in the pipeline, if it has one


@dataclass(frozen=True)
class Weights:
    place: str  # an absolute path, or a hub id
    commit: str | None  # of a hub id
    files: tuple[str, ...]
    digest: str  # of their contents

    @classmethod
    def find(cls, model: str) -> Weights:
        path = Path(model).expanduser()
        if path.is_file() or (path.suffix in (".safetensors", ".ckpt") and not path.exists()):
            raise JobError(
                f"{model} names a single file, but morphing needs a folder with a {INDEX}. Convert "
                "a checkpoint with diffusers: StableDiffusionPipeline.from_single_file(FILE)"
                ".save_pretrained(FOLDER)."
            )
        if path.is_dir():
            files = _needed(model, partial(_local, path))
            return cls(str(path.resolve()), None, files, _digest(path, files))
        with _asking(model):
            if not hub.is_id(model, INDEX):
                raise JobError(f"There is no folder {model}. {_ANOTHER}")
            root = _present(model, partial(_remote, model, None), INDEX).parent
            try:
                files = _needed(model, partial(_local, root))
            except JobError:
                files = _needed(model, partial(_remote, model, root.name))
        return cls(model, root.name, files, _digest(root, files))

    def folder(self) -> Path:
        """Where the files are on this machine, which fetches those that it lacks."""
        root = Path(self.place)
        if self.commit:
            with _asking(self.place):
                root = hub.fetch(self.place, INDEX, self.commit).parent
                for file in self.files:
                    hub.fetch(self.place, file, self.commit)
        if not all(_local(root, f) for f in self.files) or _digest(root, self.files) != self.digest:
            raise JobError(
                f"On this machine, {root} does not hold the model that the job began with. "
                "Put the same folder at that path on every machine, or give a hub id."
            )
        return root

    def variant(self, part: str) -> str | None:
        halved = any(file.startswith(f"{part}/") and ".fp16" in file for file in self.files)
        return "fp16" if halved else None


def read_config(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError) as error:
        raise JobError(f"{file} is not a JSON mapping. Copy or download it again.") from error


def _needed(model: str, lookup: Lookup) -> tuple[str, ...]:
    """The small files come first, so that a wrong model is refused before gigabytes are fetched."""
    index = read_config(_present(model, lookup, INDEX))
    if "text_encoder_2" in index or any(
        kind not in (index.get(part) or ()) for part, kind in _CLASSES.items()
    ):
        kind = index.get("_class_name", "pipeline of another kind")
        raise JobError(f"{model} is a {kind}, which cannot morph. {_ANOTHER}")
    configs = {part: read_config(_present(model, lookup, file)) for part, file in CONFIGS.items()}
    unet, latent = configs["unet"], configs["vae"].get("latent_channels", 4)
    if unet.get("in_channels", 4) != latent or any(map(unet.get, _CONDITIONS)):
        raise JobError(
            f"{model} takes more than a picture and a prompt, as inpainting and depth models do. "
            + _ANOTHER
        )
    files = [*CONFIGS.values(), *_tokenizer(model, lookup)]
    return (*files, *(file for part in _STEMS for file in _tensors(model, lookup, part)))


def _tokenizer(model: str, lookup: Lookup) -> list[str]:
    settings = [file for name in _TOKENIZER if lookup(file := f"tokenizer/{name}")]
    for names in _VOCABULARIES:
        if all(map(lookup, files := [f"tokenizer/{name}" for name in names])):
            return settings + files
    raise JobError(f"{model} has no vocabulary in tokenizer/. Copy or download all of it again.")


def _tensors(model: str, lookup: Lookup, part: str) -> list[str]:
    stem = f"{part}/{_STEMS[part]}"
    for variant in ("", ".fp16"):
        if lookup(file := f"{stem}{variant}.safetensors"):
            return [file]
        if index := lookup(file := f"{stem}.safetensors.index{variant}.json"):
            names = set(read_config(index).get("weight_map", {}).values())
            shards = [f"{part}/{name}" for name in sorted(names)]
            if shards and all(shard.endswith(".safetensors") and lookup(shard) for shard in shards):
                return [file, *shards]
    raise JobError(
        f"{model} has no {stem}.safetensors, and raycd loads no pickled weights (.bin). Get that "
        "file, or convert weights that you trust with diffusers' save_pretrained."
    )


def _present(model: str, lookup: Lookup, file: str) -> Path:
    if found := lookup(file):
        return found
    raise JobError(f"{model} has no {file}, so it is not a whole diffusers pipeline. {_ANOTHER}")


def _local(root: Path, file: str) -> Path | None:
    return root / file if (root / file).is_file() else None


def _remote(repository: str, commit: str | None, file: str) -> Path | None:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with suppress(RemoteEntryNotFoundError):
        return hub.fetch(repository, file, commit)
    return None


@contextmanager
def _asking(repository: str) -> Iterator[None]:
    """Keep the hub's progress bars off the terminal, and give its refusals their remedies."""
    from huggingface_hub import errors

    try:
        with quiet("huggingface_hub"):
            yield
    except JobError:
        raise
    except errors.GatedRepoError as error:
        raise JobError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, and "
            "run `hf auth login` or set HF_TOKEN on every machine."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise JobError(
            f"{repository} is neither a folder here nor a model that the Hugging Face hub shows "
            "you. Check the name, and run `hf auth login` if the model is private."
        ) from error
    except Exception as error:  # the hub's other errors have no narrower base
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        reason = f"HTTP {status}" if status else type(cause).__name__
        raise JobError(
            f"The weights of {repository} are not in the cache and cannot be fetched "
            f"({reason}). Check the name and run again with a "
            "connection to the Hugging Face hub, or give a folder that holds the model."
        ) from error


def _digest(root: Path, files: tuple[str, ...]) -> str:
    return digest(*files, *(_file_digest(root / file) for file in files))


def _file_digest(file: Path) -> str:
    if file.name.endswith("config.json"):  # its private keys tell where it was saved, and by what
        public = {key: value for key, value in read_config(file).items() if key[:1] != "_"}
        return digest(json.dumps(public, sort_keys=True))
    blob = file.readlink() if file.is_symlink() else file
    if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name):
        return blob.name  # the hub's cache names a large file by its SHA-256
    return sha256(file)
