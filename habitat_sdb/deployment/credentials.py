"""The server's certificate and each home's key."""

import ipaddress
import os
import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_ssh_private_key,
)

from habitat_sdb.common.errors import UserError
from habitat_sdb.common.files import read_json, write_bytes, write_json
from habitat_sdb.data.folder import plain_name

LOOPBACK = "127.0.0.1"
_VALID_FOR = timedelta(days=825)


class Card(msgspec.Struct):
    address: str
    house: str = ""  # none for the server


def read_card(folder: Path, of_home: bool) -> Card:
    path = folder / "federation.json"
    if not path.is_file() or bool((card := read_json(path, Card)).house) != of_home:
        raise UserError(
            f"{folder} is not the {'homes/SCAN' if of_home else 'server'} folder that `federation init` made."
        )
    split_address(card.address)
    return card


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*):(\d{1,5})", address)
    if not (match and 0 < int(match[2]) < 2**16 and _subject_name(match[1])):
        raise UserError(f"'{address}' must be a host's name or IPv4 address, a colon and a port.")
    return match[1], int(match[2])


def _subject_name(host: str) -> x509.GeneralName | None:
    """The host as a certificate names it, unless it is neither an address nor a name that DNS allows."""
    try:
        if re.fullmatch(r"[\d.]+", host):
            return x509.IPAddress(ipaddress.ip_address(host))
        return x509.DNSName(host.encode("idna").decode())
    except ValueError:
        return None


def registered_houses(server: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(server.glob("homes/[!.]*.pub"))}


def make_credentials(folder: Path, address: str, houses: Sequence[str]) -> list[str]:
    """Keeps whatever is already there. Returns the houses that are new."""
    server = folder / "server"
    (host, _) = split_address(address)
    new = [house for house in dict.fromkeys(map(plain_name, houses)) if house not in registered_houses(server)]
    if not (server / "federation.json").exists():
        if key_file := next(chain(folder.glob("homes/*/key"), server.glob("server.key")), None):
            raise UserError(
                f"{key_file} belongs to a server that is not in {server}. Put it back, or use another folder."
            )
        _make_certificates(server, host)
        write_json(server / "federation.json", Card(address))
    elif (known := read_card(server, of_home=False).address) != address:
        raise UserError(f"{folder} was made for {known}. Give that address, or another folder.")
    for house in new:
        _enrol(folder / "homes" / house, server, Card(address, house))
    return new


def _enrol(home: Path, server: Path, card: Card) -> None:
    """A home that has a key already keeps it."""
    authority = (server / "ca.crt").read_bytes()
    if (home / "ca.crt").exists() and (home / "ca.crt").read_bytes() != authority:
        raise UserError(f"{home} belongs to another federation. Move it away, or use another folder.")
    if not (home / "key").exists():
        key = ec.generate_private_key(ec.SECP384R1())
        _write_secret(home / "key", key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    try:
        public = load_ssh_private_key((home / "key").read_bytes(), None).public_key()
    except ValueError as error:
        raise UserError(f"{home / 'key'} is not a key. Move it away to have a new one made.") from error
    write_bytes(home / "ca.crt", authority)
    write_json(home / "federation.json", card)
    write_bytes(server / "homes" / f"{card.house}.pub", public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))


def _make_certificates(server: Path, host: str) -> None:
    """The authority's key is thrown away, so that it can never sign anything else."""
    authority = ec.generate_private_key(ec.SECP384R1())
    key = ec.generate_private_key(ec.SECP384R1())
    now = datetime.now(timezone.utc)

    def signed(name: str, subject: ec.EllipticCurvePrivateKey, *extensions: Any) -> bytes:
        issuer, own = (x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)]) for text in ("authority", name))
        builder = x509.CertificateBuilder(issuer, own, subject.public_key(), x509.random_serial_number())
        builder = builder.not_valid_before(now - timedelta(days=1)).not_valid_after(now + _VALID_FOR)
        builder = builder.add_extension(x509.BasicConstraints(subject is authority, None), critical=True)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM)

    names = filter(None, map(_subject_name, dict.fromkeys([host, LOOPBACK, "localhost"])))
    _write_secret(server / "server.key", key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    write_bytes(server / "ca.crt", signed("authority", authority))
    write_bytes(server / "server.crt", signed("server", key, x509.SubjectAlternativeName(names)))


def _write_secret(path: Path, content: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
