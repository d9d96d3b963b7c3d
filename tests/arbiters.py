"""Real arbiters for a test: etcd and a Kubernetes API server. `scripts/setup --extras` has both."""

import contextlib
import http.client
import json
import os
import secrets
import shutil
import signal
import socket
import ssl
import subprocess
from pathlib import Path

from tests.cluster import private_address
from tests.deploy.programs import TOOLS, run, wait_until
from tests.python.waiting import eventually, is_stopped
from tests.security.secrets import Authority


class Daemon:
    """A program that a test may pause, kill and start again. Its output goes to `log`."""

    def __init__(self, command, log):
        self._command = [str(word) for word in command]
        self._log = log
        self._process = None

    def start(self):
        """Does nothing if it runs already."""
        if self._process is None:
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={"PATH": os.environ["PATH"]},  # No proxy, and no ETCD_ settings.
                )

    def wait_until(self, condition):
        """The condition may raise OSError until the program listens."""

        def holds():
            assert self._process.poll() is None, self._log.read_text()[-4000:]
            with contextlib.suppress(OSError, http.client.HTTPException):
                return condition()

        wait_until(holds, f"the program that logs to {self._log}")

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)
        eventually(lambda: is_stopped(self._process.pid))

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None


def _free_addresses(count, host):
    if host is None:
        return [private_address() for _ in range(count)]
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server((host, 0))) for _ in range(count)]
        return [f"{host}:{probe.getsockname()[1]}" for probe in probes]


def _request(address, tls, method, path, body=None, headers=None):
    """Returns the code and the body of the answer. `tls` is an SSLContext, or None."""
    if tls:
        connection = http.client.HTTPSConnection(address, timeout=60, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=60)
    with contextlib.closing(connection):
        connection.request(method, path, body, headers or {})
        answer = connection.getresponse()
        return answer.status, answer.read()


class Etcd:
    """An etcd cluster. `flags` and `env` are what stepwell-server needs besides `url(key)`.

    pause, resume, kill and restart take the numbers of some members, or act on all.
    """

    def __init__(self, folder, host, members, tls):
        self.addresses = _free_addresses(members, host)
        self.address = ",".join(self.addresses)
        self.flags, self.env = {}, {}
        self._tls = None
        self._etcdctl = [TOOLS / "etcdctl", f"--endpoints={self.address}"]
        self._etcdctl += ["--dial-timeout=60s", "--command-timeout=60s"]

        program = shutil.which("etcd")
        assert program, "etcd is missing; run scripts/setup --extras"
        peers = [f"http://{private_address()}" for _ in range(members)]
        common = [
            "--initial-cluster=" + ",".join(f"m{n}={peer}" for n, peer in enumerate(peers)),
            "--heartbeat-interval=50",
            "--election-timeout=500",
            "--bcrypt-cost=4",
            *(self._secure(folder) if tls else ()),
        ]
        self._members = []
        for n, (address, peer) in enumerate(zip(self.addresses, peers, strict=True)):
            url = f"{'https' if tls else 'http'}://{address}"
            command = [program, f"--name=m{n}", f"--data-dir={folder}/m{n}", *common]
            command += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
            command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
            self._members.append(Daemon(command, folder / f"m{n}.log"))

    def _secure(self, folder):
        """Makes the certificates, and returns etcd's flags for them."""
        self.authority = Authority(folder)
        ca = self.authority.ca
        served, client = self.authority.issue(*self.addresses), self.authority.issue()
        self.flags = {"arbiter_ca": ca, "arbiter_cert": client[0], "arbiter_key": client[1]}
        self._tls = ssl.create_default_context(cafile=ca)
        self._tls.load_cert_chain(*client)
        self._etcdctl += [f"--cacert={ca}", f"--cert={client[0]}", f"--key={client[1]}"]
        files = [f"--cert-file={served[0]}", f"--key-file={served[1]}", f"--trusted-ca-file={ca}"]
        return [*files, "--client-cert-auth", "--enable-grpc-gateway=false"]

    def url(self, key="stepwell"):
        return f"etcd://{self.address}/{key}"

    def etcdctl(self, *arguments):
        return run(*self._etcdctl, *arguments, env={"no_proxy": "*", "NO_PROXY": "*"})

    def require_passwords(self):
        """From now on, only users may call. etcdctl goes on as root."""
        root = f"root:{secrets.token_hex()}"
        self.etcdctl("user", "add", root)
        self.etcdctl("user", "grant-role", "root", "root")
        self.etcdctl("auth", "enable")
        self._etcdctl.append(f"--user={root}")

    def add_user(self, name, password, prefix):
        """The user may read and write the keys that start with `prefix`."""
        self.etcdctl("role", "add", name)
        self.etcdctl("role", "grant-permission", name, "--prefix", "readwrite", prefix)
        self.etcdctl("user", "add", name, f"--new-user-password={password}")
        self.etcdctl("user", "grant-role", name, name)

    def _some(self, members):
        return [self._members[n] for n in members] or self._members

    def pause(self, *members):
        for member in self._some(members):
            member.pause()

    def resume(self, *members):
        for member in self._some(members):
            member.resume()

    def kill(self, *members):
        for member in self._some(members):
            member.kill()

    def restart(self, *members):
        """Kills those that run, starts them on the same data, and waits until they serve."""
        self.kill(*members)
        for member in self._some(members):
            member.start()
        for n in members or range(len(self._members)):
            self._members[n].wait_until(lambda n=n: self._has_leader(n))

    def _has_leader(self, member):
        _, metrics = _request(self.addresses[member], self._tls, "GET", "/metrics")
        return b"\netcd_server_has_leader 1" in metrics


@contextlib.contextmanager
def etcd(tmp_path, host=None, members=1, tls=False):
    """A running Etcd, on loopback or on `host`, which is an address of this machine.

    With `tls` it also insists on a client's certificate.
    """
    cluster = Etcd(_new_folder(tmp_path, "etcd"), host, members, tls)
    try:
        cluster.restart()
        yield cluster
    finally:
        cluster.kill()


class Kubernetes:
    """An API server with no nodes. `flags` and `env` are what stepwell-server needs besides
    `url(name)`, to act as a service account that may get, create and update Leases."""

    NAMESPACE = "training"
    LEASES = f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases"

    def __init__(self, folder, host, store):
        (self.address,) = _free_addresses(1, host)
        host, _, port = self.address.rpartition(":")
        self.authority = Authority(folder)
        self.env = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port}
        self.flags = {"arbiter_ca": self.authority.ca, "arbiter_credentials": folder / "token"}
        self._tls = ssl.create_default_context(cafile=self.authority.ca)
        self._admin = secrets.token_hex()

        (folder / "users").write_text(f"{self._admin},admin,admin,system:masters\n")
        cert, key = self.authority.issue(self.address)
        command = [
            TOOLS / "kube-apiserver",
            f"--etcd-servers=http://{store.address}",
            *(f"--bind-address={host}", f"--advertise-address={host}", f"--secure-port={port}"),
            *(f"--tls-cert-file={cert}", f"--tls-private-key-file={key}"),
            f"--client-ca-file={self.authority.ca}",
            f"--token-auth-file={folder}/users",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://localhost",
            *(f"--service-account-key-file={cert}", f"--service-account-signing-key-file={key}"),
            "--endpoint-reconciler-type=none",
            "--enable-priority-and-fairness=false",
        ]
        self._server = Daemon(command, folder / "apiserver.log")
        self.pause, self.resume = self._server.pause, self._server.resume
        self.kill = self._server.kill

    def url(self, name="stepwell"):
        return f"k8s://{self.NAMESPACE}/{name}"

    def request(self, method, path, body=None, token=None):
        """Returns the code and the body of the answer. Without a token it may do anything."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {token or self._admin}"}
        headers["Content-Type"] = f"application/{kind}"
        return _request(self.address, self._tls, method, path, body and json.dumps(body), headers)

    def call(self, method, path, body=None):
        """The object that a request returns. It must succeed."""
        code, answer = self.request(method, path, body)
        assert code < 300, answer
        return json.loads(answer)

    def restart(self):
        self._server.kill()
        self._server.start()
        self._server.wait_until(lambda: self.request("GET", "/readyz")[0] == 200)

    def add_account(self, name, verbs=("get", "create", "update"), users=()):
        """Returns the token of a new service account. It and `users` may do that to Leases."""
        named = {"metadata": {"name": name}}
        accounts = f"/api/v1/namespaces/{self.NAMESPACE}/serviceaccounts"
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.NAMESPACE}"
        rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": verbs}
        subjects = [{"kind": "ServiceAccount", "name": name}]
        subjects += [{"kind": "User", "name": user} for user in users]
        binding = {"roleRef": {"kind": "Role", "name": name}, "subjects": subjects}
        self.call("POST", accounts, named)
        self.call("POST", f"{rbac}/roles", named | {"rules": [rule]})
        self.call("POST", f"{rbac}/rolebindings", named | binding)
        lasting = {"spec": {"expirationSeconds": 86400}}
        token = self.call("POST", f"{accounts}/{name}/token", lasting)["status"]["token"]
        # The role takes a moment to reach the server's cache.
        absent = f"{self.LEASES}/absent"
        self._server.wait_until(lambda: self.request("GET", absent, token=token)[0] == 404)
        return token


@contextlib.contextmanager
def kubernetes(tmp_path, host=None):
    """A running Kubernetes, on loopback or on `host`, which is an address of this machine."""
    folder = _new_folder(tmp_path, "kubernetes")
    with etcd(folder) as store:
        api = Kubernetes(folder, host, store)
        try:
            api.restart()
            api.call("POST", "/api/v1/namespaces", {"metadata": {"name": api.NAMESPACE}})
            api.flags["arbiter_credentials"].write_text(api.add_account("stepwell"))
            yield api
        finally:
            api.kill()


def _new_folder(parent, name):
    folder = Path(parent, f"{name}-{secrets.token_hex(4)}")
    folder.mkdir(parents=True)
    return folder
