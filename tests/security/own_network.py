"""Runs a test in a network of its own, where an address off loopback is open to nobody else."""

import functools
import os
import subprocess
import sys

import pytest

#: An address of that network's only machine, which is not loopback.
FAR = "192.0.2.1"
_INSIDE = "IN_OWN_NETWORK"
_SET_UP = f'PATH=$PATH:/usr/sbin; ip link set lo up && ip address add {FAR}/32 dev lo && exec "$@"'


def in_own_network(test):
    """Has another pytest run it there, which takes a second or two to start."""

    @functools.wraps(test)
    def relaunch(**fixtures):
        if _INSIDE in os.environ:
            test(**fixtures)
            return
        this_test = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", _SET_UP, "sh"]
        command += [sys.executable, "-m", "pytest", "-m", "slow", this_test]
        direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        run = subprocess.run(command, env=direct | {_INSIDE: "1"}, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr

    return pytest.mark.slow(relaunch)
