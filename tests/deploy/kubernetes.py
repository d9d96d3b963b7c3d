"""A real API server, in a network namespace of its own. It has no kubelets."""

import json
import secrets
import subprocess

from tests.deploy.containers import Namespace
from tests.deploy.programs import TOOLS, run, wait_until


class ApiServer:
    def __init__(self, folder):
        self._folder = folder
        self.namespace = Namespace()
        self._processes = []
        self.ca = folder / "apiserver.crt"
        self._env = {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def start(self):
        folder, token = self._folder, secrets.token_hex()
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
        self._spawn("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        self._spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--advertise-address=127.0.0.1",
            "--bind-address=0.0.0.0",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={folder}/accounts.key",
            f"--service-account-signing-key-file={folder}/accounts.key",
        )
        cluster = {"server": "https://127.0.0.1:6443", "certificate-authority": "apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(json.dumps(config))
        wait_until(self._is_ready, f"the API server, which logs to {folder}")

    def start_controllers(self, *controllers):
        """Those of the controller manager that are named, and the scheduler."""
        common = [f"--kubeconfig={self._env['KUBECONFIG']}", "--leader-elect=false"]
        common.append("--secure-port=0")
        self._spawn("kube-controller-manager", *common, f"--controllers={','.join(controllers)}")
        self._spawn("kube-scheduler", *common)

    def _spawn(self, program, *args):
        with (self._folder / f"{program}.log").open("wb") as log:
            command = [*self.namespace.enter, TOOLS / program, *args]
            self._processes.append(subprocess.Popen(command, stdout=log, stderr=log))

    def _is_ready(self):
        assert all(process.poll() is None for process in self._processes), f"see {self._folder}"
        try:
            return self.kubectl("get", "--raw", "/readyz") == "ok"
        except AssertionError:
            return False

    def kubectl(self, *args, **options):
        command = [TOOLS / "kubectl", "--warnings-as-errors", *args]
        return self.namespace.run(*command, env=self._env, **options)

    def helm(self, *args):
        return self.namespace.run(TOOLS / "helm", *args, env=self._env)

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self.namespace.close()
