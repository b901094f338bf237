"""An OAuth provider on loopback: signing keys, a JWKS that lists them, and a token endpoint for client credentials."""

import base64
import json
import ssl
import subprocess
import tempfile
import threading
import time
import urllib.parse
import uuid
from collections.abc import Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .certificates import Identity

ISSUER = "https://provider.test/"
AUDIENCE = "the-log"
RSA = ["-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048"]
KEY_OPTIONS = {
    "RS256": RSA,
    "PS256": RSA,
    "ES256": ["-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256"],
    "ES384": ["-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-384"],
    "EdDSA": ["-algorithm", "ED25519"],
}


def base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def signed_part(header: Mapping[str, object], claims: Mapping[str, object]) -> str:
    """A JWT up to its second dot. A field that is `None` is left out."""
    parts = ({name: value for name, value in part.items() if value is not None} for part in (header, claims))
    return ".".join(base64url(json.dumps(part).encode()) for part in parts)


def good_claims(name: str, seconds: float = 3600) -> dict[str, object]:
    now = time.time()
    return {"iss": ISSUER, "aud": AUDIENCE, "sub": name, "iat": int(now), "exp": int(now + seconds), "scope": "log"}


def openssl(*args: object) -> bytes:
    return subprocess.run(["openssl", *map(str, args)], check=True, capture_output=True).stdout


class Key:
    def __init__(self, folder: Path, algorithm: str = "RS256") -> None:
        self.algorithm = algorithm
        self.id = uuid.uuid4().hex
        self._file = folder / f"{self.id}.key"
        openssl("genpkey", *KEY_OPTIONS[algorithm], "-out", self._file)
        self.jwk = {"kid": self.id, "use": "sig", "alg": algorithm, **self._public_part()}

    def token(self, claims: Mapping[str, object], **header: object) -> str:
        signed = signed_part({"alg": self.algorithm, "kid": self.id, "typ": "JWT"} | header, claims)
        return f"{signed}.{base64url(self._sign(signed.encode()))}"

    @property
    def _coordinate_size(self) -> int:
        return int(self.algorithm[2:]) // 8

    def _public_part(self) -> dict[str, str]:
        """Each number is at a fixed distance from the end of the public key's DER."""
        der = openssl("pkey", "-in", self._file, "-pubout", "-outform", "DER")
        if self.algorithm == "EdDSA":
            return {"kty": "OKP", "crv": "Ed25519", "x": base64url(der[-32:])}
        if self.algorithm.startswith("ES"):
            size = self._coordinate_size
            point = {"x": base64url(der[-2 * size : -size]), "y": base64url(der[-size:])}
            return {"kty": "EC", "crv": f"P-{8 * size}", **point}
        return {"kty": "RSA", "n": base64url(der[-261:-5]), "e": base64url(der[-3:])}

    def _sign(self, message: bytes) -> bytes:
        options = [] if self.algorithm == "EdDSA" else ["-digest", f"sha{self.algorithm[2:]}"]
        if self.algorithm.startswith("PS"):
            options += ["-pkeyopt", "rsa_padding_mode:pss", "-pkeyopt", "rsa_pss_saltlen:digest"]
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(message)
            signature = openssl("pkeyutl", "-sign", "-rawin", "-inkey", self._file, "-in", file.name, *options)
        if not self.algorithm.startswith("ES"):
            return signature
        # OpenSSL gives two integers in DER, and a JWT has them side by side at a fixed size.
        end = 4 + signature[3]
        numbers = signature[4:end], signature[end + 2 :]
        return b"".join(int.from_bytes(it, "big").to_bytes(self._coordinate_size, "big") for it in numbers)


class Provider:
    """It lists `keys`, and signs with the first. A client's id is its name, and any secret will do."""

    def __init__(self, folder: Path, identity: Identity | None = None) -> None:
        """With an `identity`, it speaks HTTPS."""
        self.keys = [Key(folder)]
        self.lifetime = 3600
        self.is_down = False
        self.key_requests = 0
        self.issued: list[str] = []
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                provider.key_requests += 1
                if provider.is_down or self.path != "/keys":
                    self.send_error(503 if provider.is_down else 404)
                else:
                    self.answer(provider.jwks())

            def do_POST(self) -> None:
                self.rfile.read(int(self.headers["Content-Length"]))
                client, _ = base64.b64decode(self.headers["Authorization"].split()[1]).decode().split(":")
                token = provider.token(urllib.parse.unquote_plus(client))
                self.answer(json.dumps({"access_token": token, "token_type": "Bearer"}))

            def answer(self, body: str) -> None:
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body.encode())

            def log_message(self, format: str, *args: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if identity:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*identity)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if identity else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def jwks(self) -> str:
        return json.dumps({"keys": [key.jwk for key in self.keys]})

    def token(self, name: str, **changes: object) -> str:
        token = self.keys[0].token(good_claims(name, self.lifetime) | changes)
        self.issued.append(token)
        return token

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
