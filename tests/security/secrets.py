"""Certificates and tokens that are made for a test, and a model to try them on."""

import itertools
import subprocess

import numpy as np

import stepwell

TOKENS = {
    grant: f"secret-{number}-0123456789abcdef"
    for number, grant in enumerate(["read", "write", "admin", "peer", "admin team-a/"])
}

_NEW_KEY = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]


class Authority:
    def __init__(self, folder, parent=None):
        self._folder = folder
        self._serials = itertools.count(1)
        signer = ("-CA", parent.ca, "-CAkey", parent._key) if parent else ()
        self.ca, self._key = self._make(f"ca-{folder.name}", *signer)

    def issue(self, *addresses, usage="serverAuth,clientAuth"):
        """A certificate and its key, for the hosts of those addresses or for a client."""
        hosts = [address.rpartition(":")[0] for address in addresses] or ["127.0.0.1"]
        names = ",".join(f"IP:{host}" for host in hosts)
        return self._make(
            f"leaf-{next(self._serials)}",
            *("-CA", self.ca, "-CAkey", self._key),
            *("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"),
            *("-addext", f"extendedKeyUsage={usage}"),
        )

    def _make(self, name, *options):
        cert, key = self._folder / f"{name}.crt", self._folder / f"{name}.key"
        command = ["openssl", "req", "-x509", *_NEW_KEY, "-subj", f"/CN={name}", *options]
        subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
        return cert, key


def train_a_step(client, name="m"):
    """Large enough to span three shards, and to use shared memory."""
    zeros = np.zeros(300_000, np.float32)
    model = client.open(name, {"w": zeros}, optimizer=stepwell.SGD(lr=1))
    before = model.params["w"].copy()
    model.step({"w": zeros + 1})
    np.testing.assert_array_equal(model.params["w"], before - 1)
    return model
