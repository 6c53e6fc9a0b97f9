"""The folders that `federation init` makes: the server's TLS certificate, each client's key, and their node configs.

DIR/server holds the certificate and, under homes/, the clients' public keys. DIR/homes/SCAN is one client's folder.
"""

import ipaddress
import os
import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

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
CLIENTS_FOLDER = "homes"
_NODE_CONFIG = "federation.json"
_AUTHORITY_NAME = "authority"
_VALID_FOR = timedelta(days=825)


class NodeConfig(msgspec.Struct):
    """The contents of federation.json in the server's or a client's folder."""

    address: str  # Where clients reach the server.
    house: str = ""  # The client's scan, which is empty for the server.


def read_server_config(folder: Path) -> NodeConfig:
    """Returns the node config in the server's folder. Refuses any other folder."""
    return _read_node_config(folder, is_client=False)


def read_client_config(folder: Path) -> NodeConfig:
    """Returns the node config in a client's folder. Refuses any other folder."""
    return _read_node_config(folder, is_client=True)


def registered_clients(server: Path) -> dict[str, Path]:
    """Returns the file of each client's public key in the server's folder."""
    return {path.stem: path for path in sorted(server.glob(f"{CLIENTS_FOLDER}/[!.]*.pub"))}


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of HOST:PORT. Refuses a host that a certificate cannot name."""
    match = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9.-]*):(\d{1,5})", address)
    if not (match and 0 < int(match[2]) < 2**16 and _subject_name(match[1])):
        raise UserError(f"'{address}' must be a host's name or IPv4 address, a colon and a port.")
    return match[1], int(match[2])


def make_credentials(folder: Path, address: str, clients: Sequence[str]) -> list[str]:
    """Makes the server's folder and each client's, keeping whatever is already there. Returns the new clients."""
    server = folder / "server"
    host, _ = split_address(address)
    registered = registered_clients(server)
    new_clients = [client for client in dict.fromkeys(map(plain_name, clients)) if client not in registered]
    if (server / _NODE_CONFIG).exists():
        stored_address = read_server_config(server).address
        if stored_address != address:
            raise UserError(f"{folder} was made for {stored_address}. Give that address, or another folder.")
    else:
        keys = [*folder.glob(f"{CLIENTS_FOLDER}/*/key"), *server.glob("server.key")]
        if keys:
            raise UserError(
                f"{keys[0]} belongs to a server that is not in {server}. Put it back, or use another folder."
            )
        _make_certificates(server, host)
        write_json(server / _NODE_CONFIG, NodeConfig(address))
    for client in new_clients:
        _register_client(folder / CLIENTS_FOLDER / client, server, NodeConfig(address, client))
    return new_clients


def _read_node_config(folder: Path, is_client: bool) -> NodeConfig:
    path = folder / _NODE_CONFIG
    config = read_json(path, NodeConfig) if path.is_file() else None
    if config is None or bool(config.house) != is_client:
        expected = f"{CLIENTS_FOLDER}/SCAN" if is_client else "server"
        raise UserError(f"{folder} is not the {expected} folder that `federation init` made.")
    split_address(config.address)
    return config


def _register_client(folder: Path, server: Path, config: NodeConfig) -> None:
    """Fills a client's folder and gives the server its public key. A client that already has a key keeps it."""
    authority = (server / "ca.crt").read_bytes()
    if (folder / "ca.crt").exists() and (folder / "ca.crt").read_bytes() != authority:
        raise UserError(f"{folder} belongs to another federation. Move it away, or use another folder.")
    key_file = folder / "key"
    if not key_file.exists():
        _write_secret(key_file, _new_key().private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
    try:
        public_key = load_ssh_private_key(key_file.read_bytes(), None).public_key()
    except ValueError as error:
        raise UserError(f"{key_file} is not a key. Move it away to have a new one made.") from error
    write_bytes(folder / "ca.crt", authority)
    write_json(folder / _NODE_CONFIG, config)
    public_file = server / CLIENTS_FOLDER / f"{config.house}.pub"
    write_bytes(public_file, public_key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH))


def _make_certificates(server: Path, host: str) -> None:
    """Writes a certificate authority, and the server's key and certificate.

    The authority's key is thrown away, so that it can never sign anything else.
    """
    authority_key = _new_key()
    server_key = _new_key()
    hosts = filter(None, map(_subject_name, dict.fromkeys([host, LOOPBACK, "localhost"])))
    authority = _unsigned_certificate(_AUTHORITY_NAME, authority_key, is_authority=True)
    certificate = _unsigned_certificate("server", server_key, is_authority=False)
    certificate = certificate.add_extension(x509.SubjectAlternativeName(hosts), critical=False)
    _write_secret(server / "server.key", server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    write_bytes(server / "ca.crt", authority.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM))
    write_bytes(server / "server.crt", certificate.sign(authority_key, hashes.SHA384()).public_bytes(Encoding.PEM))


def _unsigned_certificate(name: str, key: ec.EllipticCurvePrivateKey, is_authority: bool) -> x509.CertificateBuilder:
    now = datetime.now(timezone.utc)
    return (
        x509.CertificateBuilder()
        .issuer_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _AUTHORITY_NAME)]))
        .subject_name(x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + _VALID_FOR)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
    )


def _subject_name(host: str) -> x509.GeneralName | None:
    """Returns the host as a certificate names it, or None if it is neither an address nor a name that DNS allows."""
    try:
        if re.fullmatch(r"[\d.]+", host):
            return x509.IPAddress(ipaddress.ip_address(host))
        return x509.DNSName(host.encode("idna").decode())
    except ValueError:
        return None


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _write_secret(path: Path, content: bytes) -> None:
    """Writes a new file that only its owner can read. It never replaces a file."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
