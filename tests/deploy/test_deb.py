"""The Debian packages and the wheel, installed in a fresh root that cannot see the checkout."""

import re
import shutil
import sys

import pytest

from tests.deploy import images
from tests.deploy.images import buildah
from tests.deploy.programs import BUILD, ROOT, run

pytestmark = [pytest.mark.slow, pytest.mark.release]

UNIT = "/usr/lib/systemd/system/stepwell.service"


class Machine:
    """A minimal Debian, with the packages in /packages."""

    def __init__(self):
        images.make_base()
        self.name = buildah("from", "--pull-never", images.BASE)
        self.root = images.mount(self.name)

    def shell(self, script):
        return buildah("run", "--isolation", "chroot", self.name, "sh", "-ec", script)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", folder)
    machine = Machine()
    try:
        (machine.root / "packages").mkdir()
        for package in folder.glob("*.deb"):
            shutil.copy(package, machine.root / "packages")
        machine.shell(
            "apt-get update; DEBIAN_FRONTEND=noninteractive apt-get install --yes"
            " --no-install-recommends /packages/stepwell_*.deb python3 systemd"
        )
        yield machine
    finally:
        buildah("rm", machine.name)


def test_systemd_has_no_complaint_about_the_unit(machine):
    assert machine.shell(f"systemd-analyze verify --man=no {UNIT} 2>&1") == ""


def test_the_development_package_can_be_installed(machine):
    assert "Inst libgrpc++-dev" in machine.shell("apt-get -s install /packages/libstepwell-dev_*")
    assert "stepwellConfig.cmake" in machine.shell("dpkg --contents /packages/libstepwell-dev_*")


def test_the_wheel_trains_against_the_secured_service(machine, network, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    version = machine.shell("python3 --version").split()[1]
    target = ["--target", machine.root / "opt/site", "--python-version", version]
    run(*pip, "install", "--no-compile", "--only-binary=:all:", *target, *tmp_path.glob("*.whl"))
    shutil.copy(ROOT / "tests/packaging/one_step.py", machine.root / "opt")

    # What the comment in the config file says to do.
    machine.shell(
        "stepwell-secrets /etc/stepwell/secrets ps;"
        " chown -R stepwell: /etc/stepwell/secrets/server;"
        r" sed -i 's/^#\([a-z]\)/\1/' /etc/stepwell/server.toml"
    )
    unit = dict(re.findall(r"^(\w+)=(.*)$", machine.shell(f"cat {UNIT}"), re.MULTILINE))
    image = images.Image(machine.root, {"Env": ["PATH=/usr/bin"], "User": "root"})
    state = f"/var/lib/{unit['StateDirectory']}"
    volumes = {state: (network.volume("state", image, state), False)}
    server = network.container("ps", image, user=unit["User"], volumes=volumes)
    env = {
        "PYTHONPATH": "/opt/site",
        "STEPWELL_ADDRESS": "ps:7450",
        "STEPWELL_CA": "/etc/stepwell/secrets/worker/ca.crt",
        "STEPWELL_TOKEN_FILE": "/etc/stepwell/secrets/worker/token",
    }
    worker = network.container("worker", image, env=env)
    server.start(entrypoint=unit["ExecStart"].split())
    server.wait_until(lambda: worker.exec("stepwell", "status").returncode == 0, "the server")

    trained = worker.exec("python3", "/opt/one_step.py", "ps:7450", "linear")

    assert trained.stdout == "[0.5, 2.5]\n", trained.stderr
    assert server.stop() == 0


def test_reinstalling_keeps_the_settings_and_purging_keeps_the_models(machine):
    install = "dpkg --install /packages/stepwell_*.deb"
    machine.shell(f"echo '# Mine.' >>/etc/stepwell/server.toml; {install}")
    assert machine.shell("tail -n 1 /etc/stepwell/server.toml") == "# Mine."

    machine.shell("touch /var/lib/stepwell/mine; dpkg --purge stepwell")
    assert (machine.root / "var/lib/stepwell/mine").exists()
    machine.shell(f"rm /var/lib/stepwell/mine; {install}")
