"""The C++ client, the Rust client and the command, when a shard's primary changes."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.arbiters import etcd
from tests.cluster import private_address
from tests.conformance.actor import create_together
from tests.conformance.drivers import BIN
from tests.python.waiting import PATIENCE, await_timeout, in_background, run_command
from tests.sharding.job import cli
from tests.standbys.copies import Copies, Copy, found

pytestmark = pytest.mark.slow

LANGUAGES = ["cpp", "burn"]
# The first three have a push in flight at each blow, and the others have idle streams.
WORKERS = [("cpp", "auto"), ("cpp", "tcp"), ("burn", "tcp"), ("cpp", "auto"), ("burn", "tcp")]
EARLY = 3
SIZE = 1000


@pytest.fixture(scope="module")
def arbiter(tmp_path_factory):
    with etcd(tmp_path_factory.mktemp("etcd")) as running:
        yield running


def status(address, *model):
    return json.loads(cli(address, "status", *model, "--json"))


def switch_over(copies, *arguments):
    """What the command prints. A standby that a busy machine got dropped is waited for."""

    def attempt():
        command = [BIN / "stepwell", "--address", copies.address, "switchover", *arguments]
        done = run_command(command, capture_output=True, text=True)
        assert done.returncode == 0 or "standby" in done.stderr, done.stderr
        return done.returncode == 0 and done.stdout

    return found(attempt)


def train(new_actor, address, name, blows):
    """Takes a step across each blow, and returns the bytes that every worker ends with."""
    random = np.random.default_rng(0)
    workers = create_together(
        [new_actor(language, address, transport=transport) for language, transport in WORKERS],
        name,
        {"w": random.normal(size=SIZE)},
        optimizer={"kind": "AdamW", "lr": 0.1},
    )

    def push(some):
        return [in_background(worker.step, {"w": random.normal(size=SIZE)}) for worker in some]

    def early_ones_have_pushed():
        models = status(address, name)["models"]  # A standby lists none.
        return sum(worker["pushed"] for model in models for worker in model["workers"]) == EARLY

    for step, blow in enumerate([None, *blows], start=1):
        pushes = push(workers[:EARLY])
        if blow:
            found(early_ones_have_pushed)
            blow()
        pushes += push(workers[EARLY:])
        assert {pushed.result()["global_step"] for pushed in pushes} == {step}
    (bits,) = {worker.view().params["w"].tobytes() for worker in workers}
    return bits


@pytest.mark.parametrize("shards", [1, 2])
def test_workers_ride_out_a_kill_a_freeze_and_a_switchover(
    new_actor, server, arbiter, tmp_path, name, shards
):
    with Copies(tmp_path, arbiter.url(name), shards) as copies:
        blows = [
            lambda: copies.fail_over(0, Copy.kill).wipe(),
            lambda: copies.start().fail_over(shards - 1, Copy.freeze),
            lambda: switch_over(copies.start()),
        ]
        disturbed = train(new_actor, copies.start().address, name, blows)
    assert disturbed == train(new_actor, server.address, name, [None] * len(blows))


def test_the_command_shows_the_copies_and_switches_over(arbiter, tmp_path, name):
    # So long a lease that nothing but the command changes the primary.
    with Copies(tmp_path, arbiter.url(name), lease="10m") as copies:
        old, new = copies.start().primary(), copies.standby()
        found(lambda: status(old.address)["copies"] == 2)
        said = cli(new.address, "switchover")
        term = found(new.term_led)
        assert said == f"{new.address} took over from {old.address}, in term {term}\n"

        def roles():
            shown = status(old.address)["replication"]["copies"]
            return [(copy["address"], copy["role"]) for copy in shown]

        found(lambda: roles() == [(new.address, "primary"), (old.address, "in_sync")])
        assert "there is no shard 1" in cli(
            old.address, "switchover", "--shard", "1", succeeds=False
        )

        new.kill()
        table = cli(copies.address, "status")
        assert f"no primary answers; this is the view of the standby at {old.address}" in table


def test_switching_over_needs_a_standby_in_sync(arbiter, server, tmp_path, name):
    assert "--arbiter" in cli(server.address, "switchover", succeeds=False)
    with Copies(tmp_path, arbiter.url(name), copies=1) as copies:
        assert "no standby" in cli(copies.start().address, "switchover", succeeds=False)


def test_the_command_takes_and_lists_backups(new_actor, server, tmp_path, name):
    assert "--backup-to" in cli(server.address, "backup", succeeds=False)
    with stepwell.serve(tmp_path / "data", backup_to=tmp_path / "b", backup_every="0s") as own:
        new_actor("cpp", own.address).create(name).step({"w": [1]})
        said = cli(own.address, "backup")

        newest = json.loads(cli(own.address, "backups", "--json"))[-1]
        assert newest["models"] == [{"name": name, "global_step": 1}]
        assert said.startswith(f'backed up 1 model as "{newest["name"]}"')
        assert f'"{name}" at 1' in cli(own.address, "backups")
        assert status(own.address)["backup"]["last"] == newest
        assert f" ago, to {tmp_path / 'b'}\n" in cli(own.address, "status")


class Mock:
    """A copy that says what it is told to. Unlike a frozen one, it never misses a keepalive."""

    def __init__(self):
        self.view = None
        self.status = pb.GetStatusResponse()
        self.is_stuck = False
        self.calls = set()
        self.has_stuck_call = threading.Event()
        methods = {"GetCluster": self._get_cluster, "ListCheckpoints": self._list_checkpoints}
        methods["GetStatus"] = lambda *_: self.status.SerializeToString()
        handlers = {key: grpc.unary_unary_rpc_method_handler(call) for key, call in methods.items()}
        service = grpc.method_handlers_generic_handler("stepwell.v1.ParameterServer", handlers)
        self.server = grpc.server(ThreadPoolExecutor(8), [service])
        self.port = self.server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{self.port}"
        self.server.start()

    def says(self, term, primary, *standbys, is_primary):
        copies = [{"term": term, "primary": primary, "standbys": standbys}]
        self.view = pb.GetClusterResponse(edition=2**20, copies=copies, is_primary=is_primary)

    def _get_cluster(self, *_):
        self.calls.add("GetCluster")
        return self.view.SerializeToString()

    def _list_checkpoints(self, _, context):
        """Names this copy."""
        self.calls.add("ListCheckpoints")
        if self.is_stuck:
            ended = threading.Event()
            self.has_stuck_call.set()
            if context.add_callback(ended.set):
                ended.wait()
        if not self.view.is_primary:
            context.abort(grpc.StatusCode.UNAVAILABLE, "not the primary")
        return pb.ListCheckpointsResponse(checkpoints=[{"name": self.address}]).SerializeToString()


@pytest.fixture
def mocks(monkeypatch):
    for variable in ("grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(variable, raising=False)
    pair = Mock(), Mock()
    yield pair
    for mock in pair:
        mock.server.stop(None).wait()


def test_status_shows_what_is_wrong_with_copies_and_backups(mocks):
    mock, _ = mocks
    mock.says(7, mock.address, is_primary=True)
    behind = {"role": "ROLE_CATCHING_UP", "lag_seconds": 2.5, "comparisons": 9, "mismatches": 1}
    copies = [{"address": "a:1", "role": "ROLE_PRIMARY"}, {"address": "b:1", **behind}]
    replication = {"term": 7, "min_copies": 1, "copies": copies, "problem": "\x1b[2J"}
    mock.status = pb.GetStatusResponse(
        copies=1,
        replication=replication,
        shards=[{"address": "a:1", "replication": replication}],
        backup={"destination": "s3://b/p", "problem": "no such bucket"},
    )

    lines = [" ".join(line.split()) for line in cli(mock.address, "status").splitlines()]
    assert {
        "copies 1 in sync, of at least 1",
        'copy problem "shard 0: \\x1b[2J"',
        "last backup none yet, to s3://b/p",
        "backup problem no such bucket",
        "0 a:1 primary 7 - -",
        "0 b:1 catching up 7 2.5 s 1 of 9 MISMATCHED",
    } <= set(lines)
    assert status(mock.address)["shards"][0]["replication"]["copies"][1] == {
        "address": "b:1",
        "role": "catching_up",
        "lag": 2.5,
        "comparisons": 9,
        "mismatches": 1,
    }


def who_serves(actor):
    return actor.checkpoints(model="m")[0]["name"]


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_stuck_call_moves_to_a_learned_copy_of_a_later_term(new_actor, mocks, language):
    old, new = mocks
    old.says(1, old.address, new.address, is_primary=True)
    new.says(1, old.address, new.address, is_primary=False)
    old.is_stuck = True
    asking = in_background(who_serves, new_actor(language, old.address))
    assert old.has_stuck_call.wait(PATIENCE)

    new.says(2, new.address, is_primary=True)  # The old one never hears of it.
    assert asking.result() == new.address


@pytest.mark.parametrize("language", LANGUAGES)
def test_silent_and_dead_addresses_are_passed_over_for_the_dialled_primary(
    new_actor, mocks, language
):
    primary, standby = mocks
    unreachable = private_address()
    primary.says(1, unreachable, is_primary=True)
    standby.says(1, unreachable, is_primary=False)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        given = [f"127.0.0.1:{silent.getsockname()[1]}", private_address(), standby.address]
        actor = new_actor(language, ", ".join([*given, primary.address]))
        assert who_serves(actor) == primary.address


@pytest.mark.parametrize("language", LANGUAGES)
def test_a_token_does_not_go_in_clear_to_a_learned_copy(new_actor, mocks, monkeypatch, language):
    monkeypatch.setenv("STEPWELL_TOKEN", "a-token-that-no-server-knows")
    near, far = mocks
    elsewhere = f"[::ffff:127.0.0.1]:{far.port}"  # It leads to the mock, but is not named loopback.
    near.says(1, elsewhere, near.address, is_primary=False)
    with pytest.raises(stepwell.InvalidArgument, match="in clear"):
        new_actor(language, near.address)

    near.says(2, near.address, elsewhere, is_primary=True)
    actor = new_actor(language, near.address, timeout=1)
    near.says(3, elsewhere, near.address, is_primary=False)
    await_timeout(lambda: who_serves(actor), "in clear")
    assert not far.calls
