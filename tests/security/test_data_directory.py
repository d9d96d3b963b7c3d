"""No other user of the machine can read the models from the disk."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

import stepwell
from tests.compatibility import sample
from tests.security.secrets import train_a_step

NEEDS_ROOT = "only root can give a folder away"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def open_to_others(folder):
    return [path for path in folder.rglob("*") if mode(path) & 0o077]


def test_a_new_directory_and_all_in_it_are_private(tmp_path):
    with stepwell.serve(tmp_path / "data") as server:
        client = stepwell.connect(server.address, timeout=60)
        train_a_step(client)
        client.checkpoint("m", "kept")
        assert mode(server.data_dir) == 0o700
        assert open_to_others(server.data_dir) == []


def test_one_of_the_first_release_becomes_private(tmp_path):
    subprocess.run(["tar", "-xf", sample.FOLDER / "format-1.tar.gz", "-C", tmp_path], check=True)
    data = tmp_path / "1-shards/shard-0"
    (data / "notes").write_text("Not the server's.")
    (tmp_path / "outside").touch()
    (data / "db/link").symlink_to(tmp_path / "outside")
    for path in (data, *data.rglob("*")):
        os.chown(path, os.getuid(), -1)
        path.chmod(0o755)

    with stepwell.serve(data) as server:
        assert stepwell.connect(server.address).read("sample").global_step == sample.KILLED
        assert mode(data) == 0o700
        assert sorted(open_to_others(data)) == [data / "notes"]
        assert mode(tmp_path / "outside") == 0o755


def test_a_directory_that_all_share_keeps_its_mode(tmp_path):
    tmp_path.chmod(0o1777)
    with stepwell.serve(tmp_path):
        assert mode(tmp_path) == 0o1777
        assert open_to_others(tmp_path) == []


@pytest.mark.skipif(os.getuid() != 0 and not os.environ.get("CI"), reason=NEEDS_ROOT)
def test_a_mount_that_the_server_does_not_own_serves(tmp_path, monkeypatch):
    """As under fsGroup, where the kubelet may also open the files to the group before a start."""
    assert os.getuid() == 0, f"{NEEDS_ROOT}, and CI may leave no test out"
    mount, program = tmp_path / "mount", tmp_path / "without-privileges"
    mount.mkdir()
    os.chown(mount, 12345, os.getgid())
    mount.chmod(0o2770)
    server = Path(os.environ["STEPWELL_SERVER"])
    program.write_text(f'#!/bin/sh\nexec setpriv --bounding-set=-all "{server}" "$@"\n')
    program.chmod(0o700)
    monkeypatch.setenv("STEPWELL_SERVER", str(program))

    for step in (1, 2):
        with stepwell.serve(mount) as server:
            with train_a_step(stepwell.connect(server.address, timeout=60)) as model:
                assert model.global_step == step
            assert mode(mount) == 0o2770
            assert open_to_others(mount) == []
            assert "other users" not in server.log()
        subprocess.run(["chmod", "-R", "g+rwX", mount], check=True)
