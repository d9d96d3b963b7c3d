"""Runs images without an engine: as their user, on a read-only root, in namespaces of their own."""

import json
import shlex
import subprocess
from pathlib import Path

from tests.deploy.programs import run, wait_until


class Namespace:
    """A network namespace with only loopback, which lasts until it is closed."""

    def __init__(self):
        command = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, *command, **options):
        return run(*self.enter, *command, **options)

    def close(self):
        self._holder.communicate()


class Container:
    """`volumes` maps each path inside to a folder outside, and whether it is read-only."""

    def __init__(self, image, host, hosts_file, log, *, env=None, volumes=None, user=None):
        self.image, self.host, self.process = image, host, None
        self._log = log
        self._user = user or image.config["User"]
        self._env = [*image.config["Env"], *(f"{k}={v}" for k, v in (env or {}).items())]
        self._mounts = {
            "/etc/hosts": (hosts_file, True),
            "/dev": ("/dev", False),
            **image.mounts,
            **(volumes or {}),
        }

    def _command(self, words):
        root = self.image.root
        steps = [["mount", "--bind", "-o", "ro", root, root]]
        steps.append(["mount", "-t", "proc", "proc", root / "proc"])
        for inside, (outside, read_only) in self._mounts.items():
            mode = "ro" if read_only else "rw"
            steps.append(["mount", "--bind", "-o", mode, outside, f"{root}{inside}"])
        chroot = ["chroot", f"--userspec={self._user}", "--groups=", root]
        steps.append(["exec", *chroot, "env", "-i", *self._env, *words])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return [*self.host.enter, "unshare", "--mount", "sh", "-c", script]

    def start(self, *args, entrypoint=None):
        command = self._command([*(entrypoint or self.image.config["Entrypoint"]), *args])
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        return self

    def exec(self, *words):
        return subprocess.run(self._command(words), capture_output=True, text=True, timeout=120)

    def log(self):
        return self._log.read_text()

    def wait(self):
        """Returns the exit code."""
        return self.process.wait(timeout=600)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def is_healthy(self):
        kind, *check = self.image.config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.exec(*check).returncode == 0

    def wait_until(self, condition, what):
        def holds():
            assert self.process.poll() is None, self.log()
            return condition()

        wait_until(holds, what)

    def stepwell(self, *words):
        """The output of the command, which must succeed."""
        result = self.exec("stepwell", *words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def step(self):
        """That of the only model, as the `stepwell` command in this container sees it."""
        status = json.loads(self.stepwell("status", "--json"))
        return sum(model["global_step"] for model in status["models"])


class Network:
    """Hosts on a bridge that leads nowhere else, which know each other by name."""

    def __init__(self, folder):
        self._folder = folder
        self._hosts_file = folder / "hosts"
        self._hosts_file.write_text("127.0.0.1 localhost\n")
        self._hosts_file.chmod(0o644)
        self._hub = Namespace()
        self._hub.run("ip", "link", "add", "hub", "up", "type", "bridge")
        self._containers = []
        self._hosts = 0

    def container(self, name, image, **options):
        """Makes one on a new host of that name. It is not started."""
        host, log = Namespace(), self._folder / f"{len(self._containers) + 1}.log"
        self._containers.append(Container(image, host, self._hosts_file, log, **options))
        self.attach(name, host)
        return self._containers[-1]

    def attach(self, name, host):
        """Connects a Namespace. It takes the name from any earlier host."""
        self._hosts += 1
        number = self._hosts
        peer = ["type", "veth", "peer", "name", "eth0", "netns", host.pid]
        self._hub.run("ip", "link", "add", f"port{number}", "up", "master", "hub", *peer)
        host.run("ip", "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        lines = self._hosts_file.read_text().splitlines(keepends=True)
        others = [line for line in lines if line.split()[1] != name]
        self._hosts_file.write_text("".join(others) + f"192.0.2.{number} {name}\n")

    def volume(self, name, image, path):
        """Like a named volume, it starts as a copy of the folder that it first covers."""
        folder = Path(self._folder, name)
        if not folder.exists():
            run("cp", "--archive", f"{image.root}{path}", folder)
        return folder

    def close(self):
        for container in self._containers:
            if container.process:
                container.process.kill()
                container.process.wait()
            container.host.close()
        self._hub.close()


def assert_example_trained(workers):
    results = []
    for worker in workers:
        assert worker.wait() == 0, worker.log()
        results.append(worker.log().splitlines()[-2:])
    accuracy, _hash = results[0]
    assert float(accuracy.removeprefix("test accuracy").rstrip("%")) >= 87
    assert all(result == results[0] for result in results)
