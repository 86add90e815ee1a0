"""A model on the Hugging Face hub, read by range requests.

Every request names one commit. What was fetched can therefore never go stale, and is kept in the hub's own cache.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from vklab.cache import cached
from vklab.errors import Unsupported
from vklab.models.files import File, local_file

try:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff
except ImportError as error:
    raise Unsupported(f"A hub id needs huggingface_hub ({error}): install it, or give a local source") from error


class HubFolder:
    def __init__(self, repo: str) -> None:
        self.repo = repo
        self.name = repo.split("/")[1]
        with self._explained():
            self._config = Path(hub.hf_hub_download(repo, "config.json"))
        self._commit = self._config.parent.name

    def list(self) -> list[str]:
        def download() -> bytes:
            files = hub.model_info(self.repo, revision=self._commit).siblings or []
            return json.dumps(sorted(file.rfilename for file in files)).encode()

        return json.loads(self._cached("names", download))

    def open(self, name: str) -> File:
        if name == "config.json":
            return replace(local_file(self._config), name=f"{self.repo}/{name}")
        if name not in self.list():
            raise ValueError(f"{self.repo} has no {name}")
        url = hub.hf_hub_url(self.repo, name, revision=self._commit)
        size = self._cached(f"{name}:size", lambda: f"{hub.get_hf_file_metadata(url).size:d}".encode())
        return File(f"{self.repo}/{name}", int(size), partial(self._fetch, name, url))

    def _fetch(self, name: str, url: str, offset: int, size: int) -> bytes:
        def download() -> bytes:
            span = f"{offset}-{offset + size - 1}"
            with http_stream_backoff(
                "GET",
                url,
                headers=build_hf_headers() | {"Range": f"bytes={span}", "Accept-Encoding": "identity"},
                follow_redirects=True,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            ) as response:
                hf_raise_for_status(response)
                if not response.headers.get("Content-Range", "").startswith(f"bytes {span}/"):
                    raise OSError("the server ignores range requests; download the model and give its folder")
                data = response.read()
            if len(data) != size:
                raise OSError(f"{len(data):,} of {size:,} bytes of {name} arrived")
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
