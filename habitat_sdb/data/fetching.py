"""Downloading the public graphs and annotations from their publishers."""

import hashlib
import json
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
import requests
from filelock import FileLock
from requests.adapters import HTTPAdapter
from tqdm import tqdm
from urllib3.util import Retry

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, read_records

_CATALOGUE = Path(__file__).with_name("catalogue.json")
_TIMEOUT_S = 60
_MAX_BYTES = 4 << 30
# A request is made again after 0, 2, 4 and 8 seconds, or when the server's Retry-After says.
_RETRY = Retry(total=4, backoff_factor=1, status_forcelist=(408, 429, 500, 502, 503, 504), raise_on_status=False)
_MOST_RESUMPTIONS = 20


class Download(msgspec.Struct):
    """One file to fetch. A checksum is `git:` and the file's blob id, or `json:` and its parsed content's SHA-256."""

    path: str
    url: str
    checksum: str | None = None


class Collection(msgspec.Struct):
    """The files that come under one set of terms."""

    terms: str
    files: list[Download] = []
    by_hand: str = ""  # what cannot be downloaded: where to get it, and where to put it


def catalogue() -> dict[str, Collection]:
    """Returns all that can be fetched, by name."""
    return read_json(_CATALOGUE, dict[str, Collection])


def checksum_of(path: Path, kind: str) -> str:
    """Returns a file's checksum of the kind `git` or `json`."""
    if kind == "json":
        records = json.dumps(read_records(path, dict), sort_keys=True)
        return "json:" + hashlib.sha256(records.encode()).hexdigest()
    content = path.read_bytes()
    return "git:" + hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest()


def is_as_published(path: Path, download: Download) -> bool:
    """Returns whether a file has the published checksum, if one is known."""
    try:
        return not download.checksum or checksum_of(path, download.checksum.partition(":")[0]) == download.checksum
    except UserError:
        return False


def fetch(download: Download, root: Path, mirror: str | None = None) -> bool:
    """Downloads a file, or the rest of it. Returns False, and changes nothing, if the file is already there."""
    path = root / download.path
    partial = path.with_name(f".partial-{path.name}")
    address = urlsplit(download.url)
    url = f"{mirror.rstrip('/')}/{address.netloc}{address.path}" if mirror else download.url
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".fetch.lock"):
        if path.exists():
            if not is_as_published(path, download):
                raise UserError(f"{path} is not the published file. Move it away to have that downloaded.")
            return False
        try:
            _download_with_retries(url, partial)
        except requests.RequestException as error:
            reason = error.response.status_code if error.response is not None else type(error).__name__
            raise UserError(f"Cannot download {url} ({reason}). Run the command again to carry on.") from error
        if not is_as_published(partial, download):
            partial.unlink()
            raise UserError(f"{url} did not give the published file: its checksum is wrong. Try again.")
        partial.replace(path)
    return True


def _bytes_held(partial: Path) -> int:
    return partial.stat().st_size if partial.exists() else 0


def _download_with_retries(url: str, partial: Path) -> None:
    """urllib3 repeats a request that fails. A transfer that breaks off is resumed for as long as it gains ground."""
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        for _ in range(_MOST_RESUMPTIONS):
            before = _bytes_held(partial)
            try:
                return _download(session, url, partial)
            except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError):
                if _bytes_held(partial) <= before:
                    raise
        _download(session, url, partial)


def _download(session: requests.Session, url: str, partial: Path) -> None:
    held = _bytes_held(partial)
    # Ranges count the bytes as sent, so the server must not compress them on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={held}-"} if held else {})
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_S) as response:
        if held and response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise UserError(f"{url} gave a web page, not the file. Open it in a browser.")
        if response.status_code != requests.codes.partial_content:
            held = 0
        total = held + int(response.headers.get("Content-Length", 0))
        bar = tqdm(
            desc=partial.name[9:], initial=held, total=total, unit="B", unit_scale=True, leave=False, disable=None
        )
        with bar, partial.open("ab" if held else "wb") as file:
            for chunk in response.iter_content(1 << 14):
                bar.update(file.write(chunk))
                if file.tell() > _MAX_BYTES:
                    raise UserError(f"{url} is larger than the limit of 4 GiB.")
