"""Hashes that tell whether something kept from an earlier run still stands."""

import hashlib
from functools import cache
from pathlib import Path


def file_hash(path: Path) -> str:
    """SHA-256 of the content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def code_hash() -> str:
    """Of quantcli's own files, since all installs from git share one version number."""
    package = Path(__file__).parents[1]
    code = sorted(p for p in package.rglob("*.*") if p.is_file() and "__pycache__" not in p.parts)
    return hashlib.sha256("".join(map(file_hash, code)).encode()).hexdigest()
