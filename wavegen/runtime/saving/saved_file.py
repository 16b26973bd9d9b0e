"""A saved kernel's file: IREE's module, and after it a trailer that IREE ignores. docs/deployment.md has the format."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from wavegen.ir import DTYPES
from wavegen.ir.divided import Divided
from wavegen.ir.source import Parameter
from wavegen.ops.context import refuse

from .contract import Contract

_MARK, _VERSION = b"\nwavegen module ", b"1"
_ZIP = b"PK\x03\x04"  # an IREE module is also a zip archive

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Manifest:
    iree: str  # the major and minor version
    target: str
    architecture: str | None  # of a CPU
    shared_bytes: int
    contract: Contract
    defaults: dict[str, float | None] = field(default_factory=dict)


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def checked_path(path: object) -> Path:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str) or not name or "\0" in name:
        raise refuse(f"expected the path of a file, not {path!r:.80}")
    return Path(name)


def write(path: Path, vmfb: bytes, manifest: Manifest) -> None:
    content = vmfb + _MARK + _VERSION + b"\n" + _encode(manifest) + b"\n"
    if os.path.exists(path) and not os.path.isfile(path):
        raise refuse(f"cannot write {path}: it exists, and is not a plain file")
    try:
        _replace(Path(os.path.realpath(path)), content + _checksum(content))
    except OSError as error:
        raise refuse(f"cannot write {path}: {error.strerror}") from None


def _replace(place: Path, content: bytes) -> None:
    """A reader sees the old file or the whole new one, as that gets its name last."""
    draft = place.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, place)
    finally:
        with suppress(OSError):
            draft.unlink()


def read(path: Path) -> tuple[bytes, Manifest]:
    """IREE's module, of which IREE sees nothing unless the checksum holds."""
    try:
        with open(path, "rb") as file:
            content = file.read(len(_ZIP))
            if not _ZIP.startswith(content):
                raise refuse(f"{path} is not a saved wavegen kernel")
            content += file.read()
    except OSError as error:
        raise refuse(f"cannot read {path}: {error.strerror}") from None
    vmfb, mark, trailer = content.rpartition(_MARK)
    if not mark:
        raise refuse(f"{path} has no wavegen trailer: it is cut short, or was not written by compiled.save")
    version, _, rest = trailer.partition(b"\n")
    if version.isdigit() and version != _VERSION:
        raise refuse(
            f"{path} has version {version[:20].decode()} of the format, but this wavegen reads version"
            f" {_VERSION.decode()}; save it again, or load it with the wavegen that saved it"
        )
    line, _, checksum = rest.partition(b"\n")
    if checksum != _checksum(content.removesuffix(checksum)):
        raise refuse(f"{path} is cut short or damaged: its checksum does not match")
    try:
        return vmfb, _decode(line)
    except (ValueError, KeyError, TypeError) as error:
        raise refuse(f"{path} is damaged: its manifest cannot be read ({error!r:.80})") from None


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode() + b"\n"


def _encode(manifest: Manifest) -> bytes:
    contract = manifest.contract
    parameters = [vars(each) | {"dtype": each.dtype and each.dtype.name} for each in contract.parameters]
    fields = vars(contract) | {"parameters": parameters, "written": sorted(contract.written)}
    return json.dumps(vars(manifest) | {"contract": fields}).encode()


def _decode_dim(text: str) -> str:
    """The format holds a divided dim as "K/2"."""
    dim, slash, divisor = str.partition(text, "/")
    return Divided(dim, int(divisor)) if slash else dim


def _decode(line: bytes) -> Manifest:
    manifest = json.loads(line)
    fields = manifest["contract"]
    parameters = tuple(
        Parameter(
            each["name"], each["kind"], tuple(map(_decode_dim, each["dims"])), each["dtype"] and DTYPES[each["dtype"]]
        )
        for each in fields["parameters"]
    )
    by_dim = {key: {_decode_dim(dim): n for dim, n in dict.items(fields[key])} for key in ("sizes", "multiples")}
    contract = Contract(**fields | by_dim | {"parameters": parameters, "written": frozenset(fields["written"])})
    return Manifest(**manifest | {"contract": contract})
