"""The server as pip delivers it, in a fresh environment away from the checkout."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import stepwell
from tests.docs.markdown import ROOT, python_source
from tests.python.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

RUNTIME = re.compile(r"ld-linux.*|lib(c|m|pthread|resolv|gcc_s|stdc\+\+)\.so\..*")

# Given a script, runs it against the server that serve() finds. Prints that server's program, and
# the step that the README's model has reached.
SERVE_AND_RUN = """
import os, runpy, sys, stepwell
with stepwell.serve() as server:
    os.environ["STEPWELL_ADDRESS"] = server.address
    runpy.run_path(sys.argv[1])
    step = stepwell.connect(server.address).status().models["first"].global_step
    print(os.readlink(f"/proc/{server.pid}/exe"), step)
"""


class Environment:
    """A new virtual environment that is not activated. Its programs get an empty PATH."""

    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder = folder.resolve()
        self.bin = self.folder / "venv" / "bin"
        (self.packages,) = self.folder.glob("venv/lib/python*/site-packages")
        self.server = self.packages / "stepwell_server" / "bin" / "stepwell-server"
        self.options = {"cwd": folder, "env": {"PATH": str(folder / "nothing")}, "text": True}

    def install(self, *requirements):
        pip = [sys.executable, "-I", "-m", "pip", "--quiet", "--python", self.bin / "python"]
        subprocess.run(
            [*pip, "install", "--no-compile", *requirements], cwd=self.folder, check=True
        )

    def run(self, program, *arguments):
        command = [self.bin / program, *arguments]
        return subprocess.run(command, capture_output=True, timeout=600, **self.options)

    def assert_trains_the_readmes_example(self):
        # PyTorch is borrowed, to save its download. The checkout's client does not come with it, as
        # Python does not follow the .pth files in a folder that is added like this.
        borrowed = Path(importlib.util.find_spec("torch").origin).parents[1]
        (self.packages / "torch.pth").write_text(f"{borrowed}\n")
        (self.folder / "readme.py").write_text(python_source(ROOT / "README.md"), "utf-8")

        client = self.run("python", "-c", "import stepwell; print(stepwell.__file__)")
        trained = self.run("python", "-c", SERVE_AND_RUN, "readme.py")

        assert Path(client.stdout.strip()).is_relative_to(self.packages), client.stderr
        assert trained.returncode == 0, trained.stderr
        assert trained.stdout.splitlines()[-1] == f"{self.server} 100"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The client's and the server's, built into a folder that held an older one."""
    folder = tmp_path_factory.mktemp("dist")
    (folder / "stepwell_server-0.0.1-py3-none-any.whl").touch()
    subprocess.run([ROOT / "scripts" / "wheels", folder.name], cwd=folder.parent, check=True)
    client, server = sorted(folder.iterdir())
    return client, server


@pytest.fixture(scope="module")
def installed(wheels, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(*wheels)
    return environment


def elf_files(installed):
    return [*installed.server.parent.iterdir(), *installed.packages.glob("stepwell_server.libs/*")]


def foreign(libraries, installed):
    """The libraries that are neither the wheel's nor the C and C++ runtimes."""
    paths = {Path(library).resolve() for library in libraries}
    assert any(path.is_relative_to(installed.packages) for path in paths)
    return {
        path
        for path in paths
        if not path.is_relative_to(installed.packages) and not RUNTIME.match(path.name)
    }


def test_the_two_wheels_train_the_readmes_example(installed):
    installed.assert_trains_the_readmes_example()


def test_the_launcher_becomes_a_server_that_loads_only_the_runtimes(installed, tmp_path):
    ports = tmp_path / "ports"
    flags = ["--listen=127.0.0.1:0", "--admin=127.0.0.1:0", f"--port-file={ports}"]
    command = [installed.bin / "stepwell-server", f"--data-dir={tmp_path / 'data'}", *flags]
    with subprocess.Popen(command, **installed.options) as server:
        try:
            eventually(lambda: ports.exists() or server.poll() is not None)
            status = installed.run("stepwell", "--address", ports.read_text().split()[0], "status")
            program = Path(f"/proc/{server.pid}/exe").resolve()
            mapped = Path(f"/proc/{server.pid}/maps").read_text()
        finally:
            server.terminate()

    assert f"version {stepwell.__version__}" in status.stdout, status.stderr
    assert program == installed.server
    assert foreign(re.findall(r" (/.*\.so\b.*)", mapped), installed) == set()
    assert server.returncode == 0  # SIGTERM reached the server, which stopped cleanly.


def test_the_command_loads_only_the_runtimes(installed):
    listing = subprocess.check_output(["ldd", installed.server.with_name("stepwell")], text=True)

    assert "not found" not in listing
    assert foreign(re.findall(r"=> (/.*) \(0x", listing), installed) == set()


def test_the_command_ends_by_sigpipe_when_its_reader_has_gone(installed):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [installed.bin / "stepwell", "--help"]
        result = subprocess.run(command, stdout=pipe, timeout=PATIENCE, **installed.options)

    assert result.returncode == -signal.SIGPIPE


def test_the_platform_tag_covers_every_symbol_that_is_needed(wheels, installed):
    client, server = wheels
    version = re.escape(stepwell.__version__)
    name = rf"stepwell_server-{version}-py3-none-manylinux_2_(\d+)_{os.uname().machine}\.whl"
    needs = subprocess.check_output(["objdump", "-p", *elf_files(installed)], text=True)

    assert client.name == f"stepwell-{stepwell.__version__}-py3-none-any.whl"
    promised = int(re.fullmatch(name, server.name)[1])
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= promised


def test_all_that_is_bundled_has_its_licence(wheels, installed):
    with zipfile.ZipFile(wheels[1]) as archive:
        names = [name for name in archive.namelist() if ".dist-info/licenses/" in name]
        texts = {name.split("/licenses/")[1]: archive.read(name) for name in names}
    # auditwheel puts a hash in a library's name.
    libraries = installed.packages.glob("stepwell_server.libs/*")
    patterns = [f"/*lib/*/{re.sub(r'-[0-9a-f]{8}(?=[.])', '', path.name)}" for path in libraries]
    owners = subprocess.check_output(["dpkg-query", "--search", *patterns], text=True)
    linked = {line.split(":")[0] for line in owners.splitlines()}
    header_only = {"libcli11-dev", "libxxhash-dev", "nlohmann-json3-dev", "rapidjson-dev"}

    assert "zlib1g" in linked
    for package in linked | header_only:
        assert texts[f"{package}.txt"] == Path(f"/usr/share/doc/{package}/copyright").read_bytes()
    assert any(name.startswith("libboost") for name in texts)
    assert b"Apache License" in texts["common-licenses/Apache-2.0"]


def test_without_the_servers_wheel_serve_says_what_to_install(wheels, installed, tmp_path):
    alone = Environment(tmp_path)
    alone.install("--no-deps", wheels[0])
    for dependency in installed.packages.iterdir():
        if not dependency.name.startswith("stepwell"):
            (alone.packages / dependency.name).symlink_to(dependency)
    # A script of the user's is not taken for the package of the same name.
    (tmp_path / "stepwell_server.py").write_text("import stepwell; stepwell.serve()")

    error = alone.run("python", "stepwell_server.py").stderr.splitlines()[-1]

    assert "Unavailable: stepwell-server is not installed" in error
    assert "`scripts/wheels`" in error
    assert f"`{alone.bin / 'python'} -m pip install dist/stepwell_server-*.whl`" in error


@pytest.mark.release
def test_an_install_from_git_trains_the_readmes_example(tmp_path):
    environment = Environment(tmp_path)
    url = f"git+{ROOT.as_uri()}"  # pip takes the committed HEAD, and compiles it afresh.

    environment.install(url, f"{url}#subdirectory=deploy/wheel")

    environment.assert_trains_the_readmes_example()
    assert stepwell.__version__ in environment.run("stepwell", "--version").stdout
