"""Certificate authorities for a cluster and its clients."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Identity(NamedTuple):
    """Two files in PEM."""

    certificate: Path
    key: Path


class Authority:
    def __init__(self, folder: Path, name: str = "ca", signer: "Authority | None" = None) -> None:
        """It signs its own certificate, unless it has a `signer`."""
        self.folder = folder
        options = ["-addext", "keyUsage=critical,keyCertSign", *(signer._signing() if signer else [])]
        self.own = self._make(name, f"/CN=The authority {name}", options)

    def issue(self, name: str, subject: str | None = None) -> Identity:
        """A certificate for a server at 127.0.0.1, or for a client. Its subject is `/CN=NAME` unless given."""
        extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", "subjectAltName=IP:127.0.0.1"]
        return self._make(name, subject or f"/CN={name}", self._signing() + extensions)

    def _signing(self) -> list[str]:
        return ["-CA", str(self.own.certificate), "-CAkey", str(self.own.key)]

    def _make(self, name: str, subject: str, options: list[str]) -> Identity:
        made = Identity(self.folder / f"{name}.pem", self.folder / f"{name}.key")
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", str(made.key)]
        command = ["openssl", "req", "-x509", "-days", "30", "-utf8", "-subj", subject, "-out", str(made.certificate)]
        subprocess.run(command + key + options, check=True, capture_output=True)
        return made
