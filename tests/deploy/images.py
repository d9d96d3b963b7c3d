"""Builds the Dockerfile with buildah, on a base that debootstrap makes. It needs root.

Images are kept in .cache/deploy, for one commit: HEAD, or $STEPWELL_TEST_COMMIT.
"""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.deploy.programs import ROOT, run

STORE = ROOT / ".cache" / "deploy"
BASE = "localhost/base"
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


def buildah(*args, **options):
    store = ["--root", STORE / "images", "--runroot", STORE / "run", "--storage-driver", "vfs"]
    return run("buildah", *store, *args, **options).strip()


@dataclass(frozen=True)
class Image:
    """Its files, unpacked, and its `Config` in Docker's format. `mounts` are as volumes."""

    root: Path
    config: dict
    mounts: dict = field(default_factory=dict)


def of_this_machine(root):
    """Stands in for the server's image, with this machine's programs, and takes no time to make."""
    programs = {
        "/usr": "/usr",
        "/etc/alternatives": "/etc/alternatives",
        "/opt/bin": Path(os.environ["STEPWELL_SERVER"]).resolve().parent,
        "/opt/scripts": ROOT / "deploy/bin",
    }
    owned = [
        "/var/lib/stepwell",
        *(f"/secrets/{r}" for r in ["server", "worker", "admin", "metrics"]),
    ]
    mount_points = ["/proc", "/dev", "/tmp", "/mnt", "/etcd", "/backups", SERVICE_ACCOUNT]
    run("install", "-d", root, *(f"{root}{path}" for path in [*programs, *mount_points]))
    run("install", "-d", "--owner=10001", "--group=10001", *(f"{root}{path}" for path in owned))
    for name in "bin", "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc/hosts").touch()
    (root / "etc/nsswitch.conf").write_text("hosts: files\n")
    env = ["PATH=/opt/bin:/opt/scripts:/usr/bin", "STEPWELL_DATA_DIR=/var/lib/stepwell"]
    env += ["STEPWELL_LISTEN=0.0.0.0:7450", "STEPWELL_ADMIN=0.0.0.0:7451"]
    config = {"User": "10001:10001", "Env": env, "Entrypoint": ["stepwell-server"]}
    config["Healthcheck"] = {"Test": ["CMD", "stepwell-healthcheck"]}
    return Image(root, config, {inside: (outside, True) for inside, outside in programs.items()})


def mount(container):
    root = Path(buildah("mount", container))
    (root / "etc/hosts").touch()  # To be mounted over.
    return root


def unpack(name):
    config = json.loads(buildah("inspect", "--type", "image", name))["Docker"]["config"]
    return Image(mount(buildah("from", "--pull-never", name)), config)


def names():
    return buildah("images", "--format", "{{.Name}}:{{.Tag}}").split()


def own_release():
    """This machine's release and mirror. A .deb from its build/ installs on no other release."""
    release = run("sh", "-c", '. /etc/os-release; echo "$VERSION_CODENAME"').strip()
    mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", f"Release: {release}")
    return release, mirrors.split()[0]


def make_base():
    if f"{BASE}:latest" in names():
        return
    release, mirror = own_release()
    proxy = run("apt-config", "dump", "--format", "%v", "Acquire::http::Proxy").strip()
    container = buildah("from", "scratch")
    root = Path(buildah("mount", container))
    env = {"http_proxy": proxy} if proxy else {}
    # In a mount namespace, so that an interrupted run leaves nothing mounted.
    run("unshare", "--mount", "debootstrap", "--variant=minbase", release, root, mirror, env=env)
    shutil.rmtree(root / "var/cache/apt/archives")
    (root / "etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")
    if proxy:
        (root / "etc/apt/apt.conf.d/proxy").write_text(f'Acquire::http::Proxy "{proxy}";\n')
    buildah("commit", "--quiet", "--rm", container, BASE)


def build():
    """Returns the server's image and the worker's, of committed files only."""
    revision = os.environ.get("STEPWELL_TEST_COMMIT", "HEAD")
    commit = run("git", "-C", ROOT, "rev-parse", revision).strip()
    tags = {stage: f"localhost/{stage}:{commit}" for stage in ("programs", "server", "worker")}
    for stale in set(names()) - {f"{BASE}:latest", *tags.values()}:
        buildah("rmi", "--force", stale)

    with tempfile.TemporaryDirectory() as context:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(["tar", "-xC", context], input=archive, check=True)
        ccache = run("ccache", "--get-config", "cache_dir").strip()
        usual = ["--isolation", "chroot", "--format", "docker", "--pull-never"]
        usual += ["--build-arg", f"BASE={BASE}"]
        # Without layers, which vfs would copy whole, each target would run the build stage again.
        built = ["--build-context", f"programs=container-image://{tags['programs']}"]
        cached = ["--build-arg", f"SOURCE_DIR={ROOT}", "--volume", f"{ccache}:/root/.cache/ccache"]
        cached += ["--build-arg", "LANG"]  # From the environment.
        for stage, options in ("programs", cached), ("server", built), ("worker", built):
            if tags[stage] not in names():
                options = [*usual, *options, "--target", stage, "--tag", tags[stage]]
                buildah("bud", *options, context, timeout=2400)
    return unpack(tags["server"]), unpack(tags["worker"])
