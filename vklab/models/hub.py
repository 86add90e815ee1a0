"""A model on the Hugging Face hub, read in ranges through the hub's own file system.

Every request names one commit. What was fetched can therefore never go stale, and is kept in the hub's own cache.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vklab.cache import cached
from vklab.errors import Unsupported
from vklab.models.files import File, local_file

try:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
except ImportError as error:
    raise Unsupported(f"A hub id needs huggingface_hub ({error}): install it, or give a local source") from error


class HubFolder:
    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.name = repo.split("/")[1]
        with self._explained():
            self._config = Path(hub.hf_hub_download(repo, "config.json"))
        self._commit = self._config.parent.name
        self._root = f"{repo}@{self._commit}"
        self._remote = hub.HfFileSystem()

    def list(self) -> list[str]:
        return sorted(self._sizes)

    def open(self, name: str) -> File:
        if name == "config.json":
            return replace(local_file(self._config), name=f"{self.repo}/{name}")
        if name not in self._sizes:
            raise ValueError(f"{self.repo} has no {name}")
        return File(f"{self.repo}/{name}", self._sizes[name], partial(self._fetch, name))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        def download() -> bytes:
            entries: Any = self._remote.ls(self._root)
            return json.dumps({entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}).encode()

        return json.loads(self._cached("sizes", download))

    def _fetch(self, name: str, offset: int, size: int) -> bytes:
        def download() -> bytes:
            data = self._remote.cat_file(f"{self._root}/{name}", offset, offset + size, cache_type="none")
            if len(data) != size:
                raise OSError(
                    f"{len(data):,} bytes of {name} arrived, not {size:,}. "
                    "If the server ignores range requests, download the model and give its folder"
                )
            return data

        return self._cached(f"{name}:{offset}:{size}", download)

    def _cached(self, key: str, download: Callable[[], bytes]) -> bytes:
        with self._explained():
            return cached(
                Path(constants.HF_ASSETS_CACHE, "vklab", self.repo.replace("/", "--"), self._commit), key, download
            )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise Unsupported(f"{self.repo} is gated: ask for access on its page, then run `hf auth login`") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ValueError(
                f"source {self.repo!r} is neither a local path nor a hub model that you can read"
            ) from error
        except errors.RemoteEntryNotFoundError as error:
            raise ValueError(
                f"{self.repo} is not a complete safetensors model with a config.json. "
                "If it holds GGUF files, download one and give its path."
            ) from error
        except Exception as error:  # the HTTP library, and with it the errors, differ between versions of the client
            raise Unsupported(
                f"{self.repo} is not a local path, and fetching it from the hub failed: {error.__cause__ or error}"
            ) from error
