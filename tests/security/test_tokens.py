"""Roles, prefixes and the tokens file, on one server and on several."""

import base64
import http.client

import grpc
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.python.waiting import await_push, eventually, in_background
from tests.security.secrets import TOKENS, train_a_step

NEEDS = {
    "read": ["GetCluster", "GetStatus", "Pull", "Lookup", "ListCheckpoints"],
    "write": [
        "Open",
        "Step",
        "Upload",
        "Import",
        "Publish",
        "Close",
        "CreateCheckpoint",
        "Heartbeat",
        "WriteRows",
    ],
    "admin": [
        "Restore",
        "DeleteCheckpoint",
        "Delete",
        "Purge",
        "Switchover",
        "CreateBackup",
        "ListBackups",
    ],
}
DENIED = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


@pytest.fixture
def guarded(tokens_file):
    with stepwell.serve(tokens=tokens_file) as server:
        yield server
        log = server.log()
    assert not any(token in log for token in TOKENS.values())


def connect(server, grant):
    return stepwell.connect(server.address, token=TOKENS[grant], timeout=60)


def is_denied(address, path, token, request=b""):
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            list(channel.stream_stream(path)(iter([request]), metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            return error.code() in DENIED
    return False


def request_about(method, model):
    kind = getattr(pb, f"{method}Request")
    named = "model" in kind.DESCRIPTOR.fields_by_name
    return (kind(model=model) if named else kind(session={"model": model})).SerializeToString()


def test_every_call_needs_its_role(guarded):
    methods = pb.DESCRIPTOR.services_by_name["ParameterServer"].methods_by_name
    assert {method for group in NEEDS.values() for method in group} == set(methods)
    for needed, group in NEEDS.items():
        for method in group:
            path = f"/stepwell.v1.ParameterServer/{method}"
            for token in (None, "not-a-token-of-this-server", TOKENS[needed][:-1], TOKENS["peer"]):
                assert is_denied(guarded.address, path, token), method
            for role in NEEDS:
                enough = list(NEEDS).index(role) >= list(NEEDS).index(needed)
                assert is_denied(guarded.address, path, TOKENS[role]) != enough, (method, role)


def test_every_call_keeps_to_the_prefix(guarded):
    token = TOKENS["admin team-a/"]
    for method in {method for group in NEEDS.values() for method in group} - {"GetCluster"}:
        path = f"/stepwell.v1.ParameterServer/{method}"
        if method in ("Switchover", "CreateBackup", "ListBackups"):  # These are about every model.
            assert is_denied(guarded.address, path, token), method
            continue
        assert is_denied(guarded.address, path, token, request_about(method, "team-b/m")), method
        assert not is_denied(guarded.address, path, token, request_about(method, "team-a/m"))
    disguised = pb.PullRequest(model="team-a/m", session={"model": "team-b/m"})
    path = "/stepwell.v1.ParameterServer/Pull"
    assert is_denied(guarded.address, path, token, disguised.SerializeToString())


def get(server, path, authorization=None):
    connection = http.client.HTTPConnection(server.admin_address)
    connection.request(
        "GET", path, headers={"Authorization": authorization} if authorization else {}
    )
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_status_shows_only_the_models_of_the_prefix(guarded):
    for name in ("team-a/m", "team-b/m"):
        train_a_step(connect(guarded, "write"), name)
    assert list(connect(guarded, "read").status().models) == ["team-a/m", "team-b/m"]
    assert list(connect(guarded, "admin team-a/").status().models) == ["team-a/m"]


def test_the_status_page_needs_a_token_and_the_probes_do_not(guarded):
    for path in ("/healthz", "/readyz", "/metrics"):
        assert get(guarded, path)[0] == 200
    for wrong in (None, "Bearer wrong", "Basic !", f"Bearer {TOKENS['peer']}"):
        assert get(guarded, "/", wrong)[0] == 401
    basic = base64.b64encode(f"anyone:{TOKENS['read']}".encode()).decode()
    for right in (f"Bearer {TOKENS['read']}", f"Basic {basic}"):
        assert get(guarded, "/", right)[0] == 200


def test_a_token_file_may_be_utf_16(guarded, run_cli, tmp_path):
    (tmp_path / "token").write_text(TOKENS["read"] + "\r\n", "utf-16")
    stepwell.connect(guarded.address, token_file=tmp_path / "token").status()
    assert run_cli(guarded.address, "--token-file", tmp_path / "token", "status").returncode == 0


def test_clients_take_a_token_from_a_variable_or_a_file(guarded, run_cli, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(TOKENS["write"] + "\r\n", "utf-8-sig")
    with pytest.raises(stepwell.PermissionDenied, match="STEPWELL_TOKEN"):
        stepwell.connect(guarded.address)
    train_a_step(stepwell.connect(guarded.address, token_file=tmp_path / "token"))
    monkeypatch.setenv("STEPWELL_TOKEN", TOKENS["read"])
    assert stepwell.connect(guarded.address).read("m").global_step == 1
    monkeypatch.delenv("STEPWELL_TOKEN")

    assert "needs a token" in run_cli(guarded.address, "status").stderr
    assert run_cli(guarded.address, "status", token=TOKENS["read"]).returncode == 0
    refused = run_cli(guarded.address, "--token-file", tmp_path / "token", "delete", "m", "--yes")
    assert "needs the role admin" in refused.stderr


def test_a_token_that_is_removed_ends_its_stream(guarded, tokens_file):
    model = train_a_step(connect(guarded, "write"))
    tokens_file.write_text(f"{TOKENS['admin']} admin\n")
    path = "/stepwell.v1.ParameterServer/GetStatus"
    eventually(lambda: is_denied(guarded.address, path, TOKENS["write"]))
    with pytest.raises(stepwell.PermissionDenied):
        model.skip()
    assert connect(guarded, "admin").status().models["m"].global_step == 1
    assert 'refused_total{reason="permission_denied"} 1' in get(guarded, "/metrics")[1]


def test_a_push_whose_token_goes_while_it_waits_counts_once(guarded, tokens_file):
    def join(grant, worker):
        options = {"optimizer": stepwell.SGD(lr=1), "mode": stepwell.Sync(2), "worker": worker}
        return connect(guarded, grant).open("m", {"w": [0.0]}, **options)

    joining = in_background(join, "write", "0")
    other, model = join("admin", "1"), joining.result()
    pushing = in_background(model.step, {"w": [2.0]})
    await_push(connect(guarded, "admin"), "m")
    tokens = tokens_file.read_text()
    tokens_file.write_text(f"{TOKENS['admin']} admin\n")
    with pytest.raises(stepwell.PermissionDenied, match="in doubt"):
        pushing.result()
    other.step({"w": [0.0]})

    tokens_file.write_text(tokens)
    path = "/stepwell.v1.ParameterServer/GetStatus"
    eventually(lambda: not is_denied(guarded.address, path, TOKENS["write"]))
    assert model.step({"w": [2.0]}).global_step == 1
    pushing = in_background(model.step, {"w": [4.0]})
    other.step({"w": [0.0]})
    assert pushing.result().global_step == 2
    assert model.params["w"] == -3


def test_the_last_token_can_be_taken_out(guarded, tokens_file):
    tokens_file.write_text("# Nobody, for now.\n")
    path = "/stepwell.v1.ParameterServer/GetStatus"
    eventually(lambda: is_denied(guarded.address, path, TOKENS["admin"]))


def test_a_file_that_turns_bad_leaves_the_earlier_tokens(guarded, tokens_file):
    tokens_file.write_text(f"write {TOKENS['write']}\n")
    eventually(lambda: connect(guarded, "read") and "line 1: expected a token" in guarded.log())
    train_a_step(connect(guarded, "write"))


def test_a_file_as_people_write_it_is_read(tmp_path):
    text = f"# Ours\r\n\r\n  {TOKENS['read']}\tWRITE\tmy team/  # Since May\r\n"
    (tmp_path / "tokens").write_text(text, "utf-8-sig", newline="")
    with stepwell.serve(tokens=tmp_path / "tokens") as server:
        train_a_step(connect(server, "read"), "my team/m")
        with pytest.raises(stepwell.PermissionDenied, match='start with "my team/"'):
            train_a_step(connect(server, "read"), "my m")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "has no tokens"),
        ("# Nobody yet.", "has no tokens"),
        ("short read", "line 1: a token has 16"),
        ("\nTOKEN", "line 2: expected a token, then"),
        ("admin TOKEN", "line 1: expected a token, then"),
        ("TOKEN admin #team/", "line 1: put a space after"),
        ("TOKEN read team-*", "not a pattern"),
        ("TOKEN read\nTOKEN admin", "line 2: its token is on an earlier line"),
    ],
)
def test_a_bad_file_is_refused_without_showing_its_tokens(tmp_path, text, complaint):
    (tmp_path / "tokens").write_text(text.replace("TOKEN", TOKENS["read"]))
    with pytest.raises(stepwell.Unavailable, match=complaint) as refusal:
        stepwell.serve(tokens=tmp_path / "tokens")
    assert TOKENS["read"] not in str(refusal.value)


def test_a_secret_that_is_given_for_its_file_is_not_shown(run_cli, authority):
    token, (cert, key) = TOKENS["admin"], authority.issue()
    pem = key.read_text()
    for flags, secret in (
        ({"tokens": token}, token),
        ({"tls_cert": cert, "tls_key": pem}, pem[30:60]),
    ):
        with pytest.raises(stepwell.Unavailable, match="cannot") as refusal:
            stepwell.serve(**flags)
        assert secret not in str(refusal.value)
    with pytest.raises(stepwell.InvalidArgument, match=r"^cannot read the token's file: [\w ]+$"):
        stepwell.connect("127.0.0.1:1", token_file=token)
    for run in (
        run_cli("127.0.0.1:1", "status", token_file=token),
        run_cli("127.0.0.1:1", "--token", token, "status"),
        run_cli("127.0.0.1:1", "status", cert=cert, key=pem),
    ):
        assert run.returncode != 0
        assert token not in run.stderr and pem[30:60] not in run.stderr


def test_followers_check_tokens_and_obey_only_peers(new_cluster, tokens_file):
    cluster = new_cluster(3, tokens=tokens_file).start()
    train_a_step(connect(cluster, "write"), "team-b/m")
    for method in ("Step", "Pull"):
        path, request = f"/stepwell.v1.ParameterServer/{method}", request_about(method, "team-b/m")
        for token in (None, TOKENS["admin team-a/"]):
            assert is_denied(cluster.addresses[1], path, token, request)
    for method in ("Greet", "Handle"):
        assert is_denied(cluster.addresses[1], f"/stepwell.peer.Peer/{method}", TOKENS["admin"])
        assert not is_denied(cluster.addresses[1], f"/stepwell.peer.Peer/{method}", TOKENS["peer"])


def test_peer_tokens_that_are_missing_or_differ_are_named(new_cluster, tokens_file, tmp_path):
    cluster = new_cluster(2, tokens=tokens_file).start(0)
    (tmp_path / "other").write_text(f"{TOKENS['read']} read")
    with pytest.raises(stepwell.Unavailable, match="TOKEN peer"):
        cluster.start(1, tokens=tmp_path / "other")
    (tmp_path / "other").write_text(f"{TOKENS['read']} peer")
    cluster.start(1, tokens=tmp_path / "other")
    client = stepwell.connect(cluster.addresses[0], token=TOKENS["read"])
    eventually(lambda: "same peer token" in client.status().shards[1].problem)
