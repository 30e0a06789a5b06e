"""Model files by name. A model that is already downloaded is opened without touching the network."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from bfdet_ray.config.fields import CHECKPOINT_SUFFIXES
from bfdet_ray.errors import BFDetError, one_line
from bfdet_ray.runtime import storage

# Safetensors only: a pickle can run code when it is opened.
FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
LONGEST_WAIT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class ModelFiles:
    """One exact version of a model, which any node can open."""

    source: str
    revision: str

    @property
    def is_file(self) -> bool:
        """Whether it is a released checkpoint, which is read in place, and not a folder."""
        return self.source.endswith(CHECKPOINT_SUFFIXES)

    @property
    def folder(self) -> str:
        if self.source.startswith("/"):
            return self.source
        if "://" in self.source:
            return _download_folder(self.source)
        return _snapshot(self.source, self.revision)


def pin(source: str) -> ModelFiles:
    """Fix the version of a Hugging Face model or a stored folder or file. The revision goes into every cache key."""
    if not source.startswith("/") and "://" not in source:
        return ModelFiles(source, Path(_snapshot(source, None)).name)
    if source.endswith(CHECKPOINT_SUFFIXES):
        if not storage.info(source).is_file:
            raise BFDetError(f"the checkpoint {source} does not exist")
        return ModelFiles(source, storage.fingerprint(storage.stamps(source)))
    if not storage.is_folder(source):
        raise BFDetError(f"the model folder {source} does not exist")
    files = storage.list_files(source)
    if not any(name.endswith(".safetensors") for name in files):
        raise BFDetError(f"{source} holds no model: it has no .safetensors file")
    return ModelFiles(source, storage.fingerprint(files))


def _snapshot(name: str, revision: str | None) -> str:
    from huggingface_hub import constants, snapshot_download

    # A huge timeout is how people say "never", but its HTTP client overflows on one of over 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, LONGEST_WAIT_SECONDS)
    for offline in (True, False):
        try:
            folder = str(snapshot_download(name, revision=revision, allow_patterns=FILES, local_files_only=offline))
        except Exception as error:  # The hub's and its HTTP client's errors share no narrower base.
            if not offline:
                raise BFDetError(f"cannot download the model {name}: {one_line(error)}") from None
        else:
            if any(Path(folder).glob("*.safetensors")):
                return folder
    raise BFDetError(f"the model {name} has no safetensors weights")


def _download_folder(source: str) -> str:
    """One copy on each node, of the folder as it is now."""
    from filelock import FileLock

    cache = Path("~/.cache/bfdet/models", storage.fingerprint(source)).expanduser()
    folder = cache / storage.fingerprint(storage.list_files(source))
    with FileLock(f"{cache}.lock"):
        if not folder.exists():
            shutil.rmtree(cache, ignore_errors=True)
            storage.copy_folder(source, f"{folder}.partial")
            Path(f"{folder}.partial").rename(folder)
    return str(folder)
