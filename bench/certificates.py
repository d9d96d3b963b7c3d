"""A throwaway certificate, for TLS on loopback."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.network import LOOPBACK


@dataclass(frozen=True)
class Certificate:
    cert: Path  # It is its own CA.
    key: Path


@contextmanager
def self_signed() -> Iterator[Certificate]:
    with tempfile.TemporaryDirectory() as folder:
        made = Certificate(Path(folder, "tls.crt"), Path(folder, "tls.key"))
        command = ["openssl", "req", "-x509", "-nodes", "-days", "1", "-subj", "/CN=bench"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-addext", f"subjectAltName=IP:{LOOPBACK.host}"]
        command += ["-out", str(made.cert), "-keyout", str(made.key)]
        subprocess.run(command, check=True, capture_output=True)
        yield made
