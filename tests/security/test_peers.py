"""Who may act as a shard, and what a shard sends to the others."""

import grpc
import pytest

import stepwell
from tests.python.waiting import eventually
from tests.security.own_network import FAR, in_own_network
from tests.security.secrets import Authority, train_a_step


def is_taken_for_a_peer(address, ca, identity, method="Greet"):
    cert, key = identity
    credentials = grpc.ssl_channel_credentials(ca.read_bytes(), key.read_bytes(), cert.read_bytes())
    with grpc.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            channel.unary_unary(f"/stepwell.peer.Peer/{method}")(b"", timeout=60)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.PERMISSION_DENIED
            return False
    return True


def test_under_mutual_tls_only_a_shards_certificate_is_a_peers(new_cluster, authority):
    cluster = new_cluster(2, tls_client_ca=authority.ca)
    shards = [authority.issue(address) for address in cluster.addresses]
    for shard, (cert, key) in enumerate(shards):
        cluster.start(shard, tls_cert=cert, tls_key=key)
    worker = cert, key = authority.issue()
    train_a_step(stepwell.connect(cluster.address, ca=authority.ca, cert=cert, key=key, timeout=60))
    neighbour = authority.issue(*cluster.addresses, usage="clientAuth")

    lead, follower = cluster.addresses
    assert is_taken_for_a_peer(follower, authority.ca, shards[0])
    for identity in (worker, neighbour):
        for address, method in ((lead, "Greet"), (follower, "Greet"), (follower, "Handle")):
            assert not is_taken_for_a_peer(address, authority.ca, identity, method)


def test_the_clients_ca_cannot_vouch_for_a_peer(new_cluster, authority, stranger, tmp_path):
    (tmp_path / "both").write_text(authority.ca.read_text() + stranger.ca.read_text())
    cluster = new_cluster(2, tls_client_ca=tmp_path / "both", tls_peer_ca=authority.ca)
    own = cert, key = authority.issue(*cluster.addresses)
    cluster.start(1, tls_cert=cert, tls_key=key)

    assert is_taken_for_a_peer(cluster.address, authority.ca, own)
    assert not is_taken_for_a_peer(cluster.address, authority.ca, stranger.issue(cluster.address))


def test_a_peers_certificate_may_come_through_an_intermediate_ca(new_cluster, authority, tmp_path):
    cluster = new_cluster(2, tls_client_ca=authority.ca)
    intermediate = Authority(tmp_path, parent=authority)
    own = cert, key = intermediate.issue(*cluster.addresses)
    cert.write_text(cert.read_text() + intermediate.ca.read_text())
    cluster.start(1, tls_cert=cert, tls_key=key)

    assert is_taken_for_a_peer(cluster.address, authority.ca, own)


def test_a_lead_whose_certificate_is_not_a_peers_is_told_so(new_cluster, authority):
    cluster = new_cluster(2, tls_client_ca=authority.ca)
    cert, key = authority.issue(cluster.addresses[1])
    cluster.start(1, tls_cert=cert, tls_key=key)
    cert, key = authority.issue("127.0.0.1:0")
    cluster.start(0, tls_cert=cert, tls_key=key, listen="127.0.0.1:0")

    client = stepwell.connect(cluster.servers[0].address, ca=authority.ca, cert=cert, key=key)
    eventually(lambda: "names its host" in client.status().shards[1].problem)


@in_own_network
def test_a_peer_token_leaves_loopback_in_clear_only_if_allowed(tokens_file, monkeypatch):
    flags = {"cluster": f"127.0.0.1:7450,{FAR}:7450", "shard": 0, "tokens": tokens_file}
    with pytest.raises(stepwell.Unavailable, match=f"peer token would go to {FAR}:7450 in clear"):
        stepwell.serve(**flags)
    with stepwell.serve(**flags, insecure=True) as server:
        assert "in clear; the setting `insecure`" in server.log()

    monkeypatch.setenv("STEPWELL_INSECURE", "1")  # It is for this process's clients.
    for exposed in (flags, {"listen": f"{FAR}:0"}):
        with pytest.raises(stepwell.Unavailable, match="--insecure"):
            stepwell.serve(**exposed)
