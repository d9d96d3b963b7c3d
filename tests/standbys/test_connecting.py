"""How the Python client finds a primary, and what it says of copies and backups."""

import os
import signal

import pytest

import stepwell
from tests.arbiters import etcd
from tests.cluster import private_address
from tests.python.waiting import PATIENCE, await_timeout, despite_timeouts
from tests.security.own_network import FAR, in_own_network
from tests.security.secrets import TOKENS, Authority, train_a_step
from tests.standbys.copies import Copies, Copy, found


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text("\n".join(f"{token} {use}" for use, token in TOKENS.items()))
    return tmp_path / "tokens"


def test_a_list_may_have_dead_and_frozen_servers(server, mortal_server, monkeypatch, name):
    frozen = mortal_server()
    os.kill(frozen.process.pid, signal.SIGSTOP)
    try:
        listed = f"{frozen.address}, {private_address()},{server.address}"
        monkeypatch.setenv("STEPWELL_ADDRESS", listed)
        client = stepwell.connect(connect_timeout=3600)
        train_a_step(client, name)
        assert name in client.status().models
    finally:
        frozen.kill()


@pytest.mark.parametrize("address", ["a:1,", ",a:1", "a:1,b", "a,b:1", "a:1 b:1", "a:1,b:0"])
def test_each_entry_of_a_list_must_be_an_address(address):
    with pytest.raises(stepwell.InvalidArgument, match="HOST:PORT, or several"):
        stepwell.connect(address)


def test_a_list_with_no_server_is_named():
    listed = f"{private_address()},{private_address()}"
    with pytest.raises(stepwell.Unavailable, match=f"no Stepwell server at {listed};"):
        stepwell.connect(listed, connect_timeout=0.2)


def test_a_refusal_is_not_hidden_by_a_dead_server(tokens):
    with stepwell.serve(tokens=tokens) as server, pytest.raises(stepwell.PermissionDenied):
        stepwell.connect(f"{private_address()},{server.address}", connect_timeout=3600)


def test_a_server_without_an_arbiter_is_one_copy(client):
    status = client.status()
    assert (status.copies, status.replication, status.backup) == (1, None, None)
    with pytest.raises(stepwell.InvalidArgument, match="no --arbiter"):
        client.switchover()
    for shard in (1, -1, "0", 0.0):
        with pytest.raises(stepwell.InvalidArgument, match="shard must be"):
            client.switchover(shard)


def test_backups_are_taken_listed_and_shown(tmp_path):
    with stepwell.serve(backup_to=tmp_path / "backups", backup_every="1h") as server:
        client = stepwell.connect(server.address, connect_timeout=PATIENCE)
        train_a_step(client)
        backup = client.backup()
        assert (backup.models, backup.shards, backup.problem) == ({"m": 1}, 1, "")
        assert client.backups()[-1] == backup
        status = client.status().backup
        assert (status.last, status.interval, status.problem) == (backup, 3600, "")


@pytest.mark.slow
def test_one_standbys_address_leads_to_every_shards_primary(new_copies):
    copies = new_copies(2, lease="40s").start()
    client = copies.connect(copies.standby(1).address)
    train_a_step(client)
    found(lambda: client.status().copies == 2)
    old = [copies.primary(shard).address for shard in copies.shards]

    def roles():
        known = [shard.replication for shard in client.status().shards if shard.replication]
        return [[(copy.address, copy.role) for copy in shard.copies] for shard in known]

    client.switchover()
    new = [copies.primary(shard).address for shard in copies.shards]
    expected = [[(a, "primary"), (b, "in_sync")] for a, b in zip(new, old, strict=True)]
    found(lambda: roles() == expected)
    train_a_step(client)


@pytest.mark.slow
def test_a_client_learns_of_a_standby_that_joins_later(new_copies):
    copies = new_copies()
    first, second = copies.all
    first.start()
    client = copies.connect(first.address)
    with pytest.raises(stepwell.InvalidArgument, match="in sync"):
        client.switchover()
    model = train_a_step(client)
    copies.start()
    found(lambda: second.address in client._connection._primaries._heard)
    copies.fail_over(0, Copy.kill)
    assert model.skip().global_step == 2


@pytest.mark.slow
def test_without_a_primary_the_status_is_a_standbys(new_copies):
    copies = new_copies(lease="40s").start()
    train_a_step(copies.connect())
    standby = copies.standby()
    copies.primary().kill()
    client = copies.connect(timeout=6)
    status = despite_timeouts(client.status)
    assert (status.replication.copies[0].address, status.models) == (standby.address, {})
    with pytest.raises(stepwell.Timeout, match="the primary of the servers at"):
        copies.connect(timeout=0.3).status("m")


@pytest.mark.slow
@pytest.mark.parametrize("secured_by", ["tokens", "certificates"])
def test_secured_copies_fail_over(new_copies, tokens, tmp_path, secured_by):
    if secured_by == "tokens":
        copies = new_copies(tokens=tokens, credentials={"token": TOKENS["admin"]})
    else:
        authority = Authority(tmp_path)
        cert, key = authority.issue()
        credentials = {"ca": authority.ca, "cert": cert, "key": key}
        copies = new_copies(tls_client_ca=authority.ca, credentials=credentials)
        for copy in copies.all:
            copy.flags["tls_cert"], copy.flags["tls_key"] = authority.issue(copy.address)
    model = train_a_step(copies.start().connect())
    copies.fail_over(0, Copy.kill).wipe()
    assert model.skip().global_step == 2
    assert (model.params["w"] == -1).all()


@in_own_network
def test_a_token_does_not_follow_the_primary_off_this_machine_in_clear(tmp_path, tokens):
    near, far = "127.0.0.1:7450", f"{FAR}:7450"
    options = {"addresses": [near, far], "tokens": tokens, "insecure": True, "lease": "40s"}
    options["credentials"] = {"token": TOKENS["admin"], "insecure": True}
    with etcd(tmp_path) as arbiter, Copies(tmp_path, arbiter.url(), **options) as copies:
        copies.all[0].start()
        copies.primary()
        careful = copies.start().connect(near, insecure=False)
        train_a_step(careful)

        copies.connect().switchover()
        copies.await_in_sync()
        with pytest.raises(stepwell.InvalidArgument, match=f"travel to {far} in clear"):
            copies.connect(near, insecure=False)
        careful._connection._timeout = 3
        await_timeout(lambda: careful.read("m"), f"travel to {far} in clear")
