"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from distributed.errors import StartupError

CONFIG_FILE = "config.json"
CONFIG_FILES = [
    CONFIG_FILE,
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
]
INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
DIGEST_SAMPLES, SAMPLE_BYTES = 64, 4096


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def fetch(model_path: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder of `model_path`, after downloading any of `patterns` that a hub model lacks."""
    if folder := _local_folder(model_path):
        return folder
    # huggingface_hub is slow to import, and a local folder does not need it.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class SlowDownloadBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 1})

    try:
        snapshot = snapshot_download(
            model_path, revision=revision, allow_patterns=patterns, tqdm_class=SlowDownloadBar
        )
    except Exception as error:  # The hub's client raises the errors of several HTTP libraries.
        wanted = f"its revision {revision!r}" if revision else "it"
        cause = " ".join(str(error).split())
        raise StartupError(
            f"{model_path!r} is not a folder, and the hub did not supply {wanted}: {cause}"
        ) from error
    return Path(snapshot)


def resolve_commit(
    model_path: str, revision: str | None, patterns: Sequence[str] = (CONFIG_FILE,)
) -> str | None:
    """The commit that a hub model's branch or tag names now, or None for a folder.

    It fetches `patterns` to find out, which also works offline from the cache.
    """
    if _local_folder(model_path):
        return None
    return fetch(model_path, [*patterns], revision).name  # Snapshots are named by commit.


def fetch_weights(model_path: str, revision: str | None = None) -> Path:
    """Fetch the weight files that the index lists. Some repositories also hold a second copy."""
    folder = fetch(model_path, [CONFIG_FILE, INDEX_FILE], revision)
    names = [SINGLE_FILE]
    if (folder / INDEX_FILE).exists():
        names = [os.path.relpath(path, folder) for path in weight_files(folder)]
    return fetch(model_path, names, revision)


def listed_tensors(model_path: str, revision: str | None) -> list[str]:
    """The checkpoint's tensor names, or none if they cannot be known without fetching weights."""
    folder = fetch(model_path, [CONFIG_FILE, INDEX_FILE], revision)
    if (folder / INDEX_FILE).exists():
        return list(_read_index(folder / INDEX_FILE))
    try:
        with safe_open(folder / SINGLE_FILE, framework="numpy") as file:
            return list(file.keys())
    except (OSError, SafetensorError):
        return []  # Loading reports a file that is missing or damaged.


def _local_folder(model_path: str) -> Path | None:
    """None if `model_path` is a name on the hub."""
    if (folder := Path(model_path).expanduser()).is_dir():
        return folder.absolute()
    if folder.exists() or model_path.startswith(("/", ".", "~")):
        raise StartupError(f"{model_path!r} is not a folder")
    return None


def digest_files(folders: Sequence[Path]) -> dict[str, str]:
    """A short hash of each checkpoint file, for checking that all nodes hold the same model.

    Only samples of a file are hashed, which is enough to tell two fine-tunes apart.
    """
    digests = {}
    for folder, owner in zip(folders, ("", "the draft's "), strict=False):
        for path in (folder / CONFIG_FILE, *weight_files(folder)):
            if path.is_file():
                size = path.stat().st_size
                digest = hashlib.sha256(str(size).encode())
                with path.open("rb") as file:
                    for start in range(0, size, max(size // DIGEST_SAMPLES, SAMPLE_BYTES)):
                        digest.update(os.pread(file.fileno(), SAMPLE_BYTES, start))
                digests[owner + path.name] = digest.hexdigest()[:12]
    return digests


def weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX_FILE
    if not index.exists():
        if (single := folder / SINGLE_FILE).exists():
            return [single]
        raise StartupError(f"{folder} has neither {single.name} nor {index.name}")
    return [folder / name for name in sorted(set(_read_index(index).values()))]


def _read_index(index: Path) -> dict[str, str]:
    """Each tensor's file."""
    try:
        return msgspec.convert(json.loads(index.read_bytes()), _Index).weight_map
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartupError(f"{index}: {error}") from error
