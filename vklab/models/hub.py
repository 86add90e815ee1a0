"""A model on the Hugging Face hub. Files in the hub's own cache are read there, and the others by byte range.

Every request names one commit. What was fetched can therefore never go stale, and is kept on disk.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub  # it loads its submodules, and reads the HF_* variables, on first use

from vklab.cache import cached
from vklab.errors import Unsupported
from vklab.models.files import File, LocalFolder
from vklab.models.safetensors_files import INDEX_FILE, SINGLE_FILE


class HubFolder:
    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.name = repo.split("/")[1]
        with self._explaining_errors():
            config = Path(huggingface_hub.hf_hub_download(repo, "config.json"))
        self._downloaded = LocalFolder(config.parent)  # the hub's cache has a folder for each commit
        self._commit = config.parent.name
        self._remote_root = f"{repo}@{self._commit}"
        self._remote = huggingface_hub.HfFileSystem()

    def file_names(self) -> list[str]:
        downloaded = self._downloaded.file_names()
        if SINGLE_FILE in downloaded or INDEX_FILE in downloaded:  # a downloaded model needs no connection
            return downloaded
        return sorted(self._remote_sizes)

    def open(self, name: str) -> File:
        label = f"{self.repo}/{name}"
        if name in self._downloaded.file_names():
            return replace(self._downloaded.open(name), name=label)
        if name not in self._remote_sizes:
            raise ValueError(f"{self.repo} has no {name}")
        return File(label, self._remote_sizes[name], partial(self._fetch, name))

    @cached_property
    def _remote_sizes(self) -> dict[str, int]:
        def download() -> bytes:
            entries: Any = self._remote.ls(self._remote_root)
            return json.dumps({entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}).encode()

        return json.loads(self._cached("sizes", download))

    def _fetch(self, name: str, offset: int, size: int) -> bytes:
        def download() -> bytes:
            data = self._remote.cat_file(f"{self._remote_root}/{name}", offset, offset + size, cache_type="none")
            if len(data) != size:
                raise OSError(
                    f"{len(data):,} bytes of {name} arrived, not {size:,}. "
                    "If the server ignores range requests, download the model and give its folder"
                )
            return data

        return self._cached(f"{name}:{offset}:{size}", download)

    def _cached(self, key: str, download: Callable[[], bytes]) -> bytes:
        folder = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "vklab", self.repo.replace("/", "--"), self._commit)
        with self._explaining_errors():
            return cached(folder, key, download)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except huggingface_hub.errors.GatedRepoError:
            raise Unsupported(f"{self.repo} is gated: ask for access on its page, then run `hf auth login`") from None
        except (huggingface_hub.errors.RepositoryNotFoundError, huggingface_hub.errors.HFValidationError):
            raise ValueError(
                f"source {self.repo!r} is neither a local path nor a hub model that you can read"
            ) from None
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            raise ValueError(
                f"{self.repo} is not a complete safetensors model with a config.json. "
                "If it holds GGUF files, download one and give its path."
            ) from None
        except Exception as error:  # the HTTP library, and with it the errors, differ between versions of the client
            raise Unsupported(
                f"{self.repo} is not a local path, and fetching it from the hub failed: {error.__cause__ or error}"
            ) from None
