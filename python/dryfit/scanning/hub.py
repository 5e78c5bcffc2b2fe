"""Finds a tokenizer by its name on the Hugging Face Hub.

Hugging Face's cache is only ever read. What it lacks is downloaded to a temporary folder.
"""

import contextlib
import http.client
import os
import re
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dryfit import _core
from dryfit.errors import UsageError

NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
LOOSE_VOCABULARY = ("vocab.txt", "vocab.json", "merges.txt")
TIMEOUT_SECONDS = 30
MAX_FILE_BYTES = 256 << 20


def _setting(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def _path(names: tuple[str, ...], default: Path) -> Path:
    return Path(os.path.expandvars(_setting(*names) or default)).expanduser()


def _home() -> Path:
    return _path(("HF_HOME",), _path(("XDG_CACHE_HOME",), Path("~/.cache")) / "huggingface")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except (OSError, ValueError):
        return ""


def _cached(name: str) -> tuple[Path | None, bool]:
    """The cached folder that has a vocabulary, and whether it has the settings too."""
    cache = _path(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), _home() / "hub")
    repository = cache / f"models--{name.replace('/', '--')}"
    commit = _read(repository / "refs" / "main")
    folder, absent = repository / "snapshots" / commit, repository / ".no_exist" / commit

    def has(*files: str) -> bool:
        return all(os.path.isfile(folder / file) for file in files)

    if not (
        commit.isalnum() and (has("tokenizer.json") or has("vocab.txt") or has("vocab.json", "merges.txt"))
    ):
        return None, False
    settings = ("tokenizer.json", "tokenizer_config.json", "config.json")
    return folder, all(has(file) or os.path.exists(absent / file) for file in settings)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Large files are served by other hosts, which must not get the user's token."""

    def redirect_request(self, req: urllib.request.Request, *details: Any) -> urllib.request.Request | None:
        request = super().redirect_request(req, *details)
        if request and urlsplit(request.full_url)[:2] != urlsplit(req.full_url)[:2]:
            request.remove_header("Authorization")
        return request


def _download(name: str, folder: Path) -> None:
    endpoint = (_setting("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = _setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN") or _read(
        _path(("HF_TOKEN_PATH",), _home() / "token")
    )
    headers = {"User-Agent": f"dryfit/{_core.VERSION}"}
    if token.strip().isprintable() and token.strip():
        headers["Authorization"] = f"Bearer {token.strip()}"
    opener = urllib.request.build_opener(_Redirects)
    for file in _core.tokenizer_files():
        if file in LOOSE_VOCABULARY and (folder / "tokenizer.json").exists():
            continue
        request = urllib.request.Request(f"{endpoint}/{name}/resolve/main/{file}", headers=headers)
        try:
            with opener.open(request, timeout=TIMEOUT_SECONDS) as response:
                content = response.read(MAX_FILE_BYTES)
                if response.length or response.read(1):
                    raise OSError(f"{file} was cut short")
        except urllib.error.HTTPError as error:
            if error.code not in (401, 403, 404):
                raise
        else:
            (folder / file).write_bytes(content)
    if not any((folder / file).exists() for file in ("tokenizer.json", *LOOSE_VOCABULARY)):
        raise UsageError(
            f"{name} is neither a path nor a model with a tokenizer.json on the Hugging Face Hub. "
            "Check the name. For a private or gated model, set HF_TOKEN."
        )


@contextlib.contextmanager
def tokenizer_folder(name: str, say: Callable[[str], None]) -> Iterator[str]:
    if not NAME.fullmatch(name) or ".." in name or name.endswith(".json"):
        raise UsageError(f"There is no tokenizer at {name}. Give a folder, a tokenizer.json or a Hub name.")
    cached, is_complete = _cached(name)
    is_offline = (_setting("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") or "").upper() in (
        "1",
        "ON",
        "YES",
        "TRUE",
    )
    if cached and (is_complete or is_offline):
        yield str(cached)
        return
    if is_offline:
        raise UsageError(
            f"{name} is not in Hugging Face's cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder."
        )
    with tempfile.TemporaryDirectory(prefix="dryfit-") as temporary:
        folder = Path(temporary)
        say(f"downloading the tokenizer {name}")
        try:
            _download(name, folder)
        except (OSError, ValueError, http.client.HTTPException) as error:
            if not cached:
                raise UsageError(
                    f"Can't download the tokenizer {name}: {error}. Check the network, or give a folder."
                ) from None
            say(f"that failed ({error}), so the cached copy is used, though it may lack some settings")
            folder = cached
        yield str(folder)
