"""A client's certificates and token."""

import contextlib
import json
import os
import re
import ssl
from pathlib import Path

from stepwell._addresses import is_this_host
from stepwell._errors import InvalidArgument
from stepwell._grpc import grpc

File = str | os.PathLike[str]

_SYSTEM_ROOTS = "system"


class Credentials:
    """Options that are left out come from the environment. Files are read again at each use."""

    def __init__(
        self,
        token: str | None = None,
        token_file: File | None = None,
        ca: File | None = None,
        cert: File | None = None,
        key: File | None = None,
        insecure: bool | None = None,
    ) -> None:
        if insecure is None:
            insecure = os.environ.get("STEPWELL_INSECURE", "").lower() in ("1", "true", "yes")
        self._insecure = insecure
        if not token and not token_file:
            token = os.environ.get("STEPWELL_TOKEN")
        self._token_file = None if token else _chosen("token_file", token_file)
        self._token = _checked(_read_token(self._token_file) or token or "")
        self._ca, self._cert, self._key = map(_chosen, ("ca", "cert", "key"), (ca, cert, key))
        if bool(self._cert) != bool(self._key):
            raise InvalidArgument("cert and key go together; give both, or neither")
        self._check_files()

    @property
    def tls(self) -> bool:
        return bool(self._ca or self._cert)

    def check_is_private(self, address: str) -> None:
        """Raises if a token would cross a network in clear."""
        has_token = self._token or self._token_file
        if has_token and not (self.tls or self._insecure or is_this_host(address)):
            raise InvalidArgument(
                f"the token would travel to {address} in clear; give ca= to turn TLS on, or on a "
                "network that you trust, insecure=True or STEPWELL_INSECURE=1"
            )

    def for_channel(self) -> grpc.ChannelCredentials:
        # grpcio's own roots are a copy of the public ones, without any that this machine has added.
        roots = ssl.get_default_verify_paths().cafile if self._ca == _SYSTEM_ROOTS else self._ca
        return grpc.ssl_channel_credentials(
            *(_read(file) or None for file in (roots, self._key, self._cert))
        )

    def metadata(self) -> tuple[tuple[str, str], ...]:
        if self._token_file:
            with contextlib.suppress(InvalidArgument):  # It may be in the middle of a change.
                self._token = _checked(_read_token(self._token_file)) or self._token
        return (("authorization", f"Bearer {self._token}"),) if self._token else ()

    def _check_files(self) -> None:
        """Raises if a certificate or key is unusable. gRPC would only log that, and keep trying."""
        for file in (self._ca != _SYSTEM_ROOTS and self._ca, self._cert):
            if file and b"-----BEGIN CERTIFICATE-----" not in _read(file):
                raise InvalidArgument(f"{file!r} is not a certificate in PEM form")
        if self._cert and _read(self._key):
            try:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(self._cert, self._key, "")
            except ssl.SSLError:
                raise InvalidArgument(
                    f"{self._key!r} is not the unencrypted PEM key of {self._cert!r}"
                ) from None


def _chosen(name: str, given: File | None) -> str | None:
    if given is not None and not isinstance(given, str | os.PathLike):
        raise InvalidArgument(f"{name} must be the path of a file, not {type(given).__name__}")
    path = os.fspath(given or os.environ.get(f"STEPWELL_{name.upper()}", "")).strip()
    if "-----BEGIN" in path:  # An error that named the "file" would print a key.
        raise InvalidArgument(f"{name} must be the path of a file, not its contents")
    return path or None


def _read_token(file: str | None) -> str:
    # Errors leave out the file's name, which may be a token that was given by mistake.
    return _read(file, "the token's file").decode("latin-1")


def _read(file: str | None, called: str = "") -> bytes:
    try:
        data = Path(file).read_bytes() if file else b""
    except OSError as error:
        raise InvalidArgument(f"cannot read {called or repr(file)}: {error.strerror}") from None
    return data.decode(json.detect_encoding(data), "replace").encode()


def _checked(token: str) -> str:
    if not isinstance(token, str) or not re.fullmatch(r"[!-~]{0,1024}", token.strip()):
        raise InvalidArgument("a token is one word of visible ASCII; give it without its role")
    return token.strip()
