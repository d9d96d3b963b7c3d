"""TLS and mutual TLS, to clients and between servers, and what an open address needs."""

import shutil
import socket
import ssl
import subprocess
import urllib.request

import pytest

import stepwell
from tests.cluster import private_address
from tests.python.waiting import eventually
from tests.security.secrets import TOKENS, train_a_step


def connects(address, **credentials):
    try:
        stepwell.connect(address, connect_timeout=0.5, **credentials)
    except stepwell.Unavailable:
        return False
    return True


def test_only_a_client_that_trusts_the_ca_connects(authority, stranger, run_cli):
    cert, key = authority.issue()
    with stepwell.serve(tls_cert=cert, tls_key=key) as server:
        train_a_step(stepwell.connect(server.address, ca=authority.ca))
        assert "sync(1)" in run_cli(server.address, "status", "--ca", authority.ca).stdout

        with pytest.raises(stepwell.Unavailable, match="give ca="):
            stepwell.connect(server.address, connect_timeout=0.5)
        assert not connects(server.address, ca=stranger.ca)
        refused = run_cli(server.address, "--timeout", 0.5, "status", ca=stranger.ca)
        assert "certificates" in refused.stderr


def test_a_certificate_for_another_host_is_not_trusted(authority):
    cert, key = authority.issue("127.9.9.9:1")
    with stepwell.serve(tls_cert=cert, tls_key=key) as server:
        assert not connects(server.address, ca=authority.ca)


def test_mutual_tls_needs_a_certificate_from_the_client_ca(authority, stranger, run_cli):
    cert, key = authority.issue()
    own = dict(zip(("cert", "key"), authority.issue(), strict=True), ca=authority.ca)
    foreign = dict(zip(("cert", "key"), stranger.issue(), strict=True), ca=authority.ca)
    with stepwell.serve(tls_cert=cert, tls_key=key, tls_client_ca=authority.ca) as server:
        train_a_step(stepwell.connect(server.address, **own))
        assert run_cli(server.address, "status", **own).returncode == 0
        assert not connects(server.address, ca=authority.ca)
        assert not connects(server.address, **foreign)


def test_the_admin_port_speaks_https_and_http(authority):
    cert, key = authority.issue()
    context = ssl.create_default_context(cafile=authority.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with stepwell.serve(tls_cert=cert, tls_key=key) as server:
        for scheme in ("https", "http"):
            assert opener.open(f"{scheme}://{server.admin_address}/readyz").read() == b"ok\n"


def test_a_running_worker_takes_up_a_new_ca(authority, stranger, tmp_path):
    address = private_address()

    def serve(issuer):
        cert, key = issuer.issue(address)
        shutil.copy(issuer.ca, tmp_path / "ca")
        return stepwell.serve(tmp_path / "data", tls_cert=cert, tls_key=key, listen=address)

    with serve(authority):
        model = train_a_step(stepwell.connect(address, timeout=60, ca=tmp_path / "ca"))
    with serve(stranger):
        assert model.skip().global_step == 2


def test_a_token_does_not_leave_this_host_in_clear(monkeypatch):
    with pytest.raises(stepwell.InvalidArgument, match=r"in clear; give ca=.*insecure=True"):
        stepwell.connect("ps.invalid:7450", token=TOKENS["read"])
    with socket.socket() as proxy:  # It refuses, so no name is looked up.
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with pytest.raises(stepwell.Unavailable):
            stepwell.connect("ps.invalid:7450", token="a", insecure=True, connect_timeout=0.1)


def test_a_cluster_moves_to_new_certificates_without_a_restart(
    new_cluster, authority, stranger, tmp_path
):
    cluster = new_cluster(3)
    files = {name: tmp_path / name for name in ("tls_cert", "tls_key", "tls_client_ca")}

    def install(issuer):
        for source, name in zip((*issuer.issue(*cluster.addresses), issuer.ca), files, strict=True):
            shutil.move(shutil.copy(source, tmp_path / "new"), files[name])
        return dict(zip(("cert", "key"), issuer.issue(), strict=True), ca=issuer.ca)

    old = install(authority)
    cluster.start(**files)
    model = train_a_step(stepwell.connect(cluster.address, timeout=60, **old))

    new = install(stranger)
    for address in cluster.addresses:
        eventually(lambda address=address: connects(address, **new))
        assert not connects(address, **old)
    assert model.skip().global_step == 2  # Connections that were open stay so.

    cluster.kill(1)  # The lead has to connect afresh, with and to the new certificates.
    cluster.start(**files)
    assert train_a_step(stepwell.connect(cluster.address, timeout=60, **new)).global_step == 3


def test_a_server_with_a_foreign_certificate_is_not_let_into_a_cluster(
    new_cluster, authority, stranger
):
    cluster = new_cluster(2)
    for shard, issuer in enumerate((authority, stranger)):
        cert, key = issuer.issue(*cluster.addresses)
        cluster.start(shard, tls_cert=cert, tls_key=key, tls_peer_ca=authority.ca)
    client = stepwell.connect(cluster.addresses[0], ca=authority.ca)
    eventually(lambda: "TLS" in client.status().shards[1].problem)


@pytest.mark.parametrize("flag", ["listen", "admin"])
def test_an_open_address_needs_tls_and_authentication(flag, authority, tokens_file, tmp_path):
    cert, key = authority.issue()
    tls = [f"--tls-cert={cert}", f"--tls-key={key}"]

    def starts(*flags):
        """In a network of its own, where 0.0.0.0 is open to nobody."""
        command = ["unshare", "--map-root-user", "--net", "sh", "-c"]
        command += ['PATH=$PATH:/usr/sbin; ip link set lo up && exec "$STEPWELL_SERVER" "$@"', "sh"]
        command += [f"--{flag}=0.0.0.0:7000", f"--data-dir={tmp_path / 'data'}", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            line = ""
            for line in server.stderr:
                if "ready:" in line or "--insecure" in line:
                    break
            else:
                pytest.fail(f"the server neither started nor asked for --insecure: {line}")
            server.terminate()
        assert not any(token in line for token in TOKENS.values())
        return "ready:" in line

    assert not starts()
    assert not starts(*tls)
    assert not starts(f"--tokens={tokens_file}")
    assert not starts("--insecure=false")
    assert starts("--insecure")
    assert starts(*tls, f"--tokens={tokens_file}")
    assert starts(*tls, f"--tls-client-ca={authority.ca}")


def test_files_that_cannot_serve_are_named(authority, tmp_path):
    cert, key = authority.issue()
    _, other_key = authority.issue()
    for flags, complaint in [
        ({"tls_cert": cert}, "go together"),
        ({"tls_cert": cert, "tls_key": other_key}, "is not the key of"),
        ({"tls_cert": key, "tls_key": cert}, "is not a certificate"),
        ({"tls_cert": cert, "tls_key": tmp_path / "none"}, "No such file"),
        ({"tls_client_ca": authority.ca}, "need --tls-cert"),
    ]:
        with pytest.raises(stepwell.Unavailable, match=complaint):
            stepwell.serve(**flags)
    for options, complaint in [
        ({"cert": cert}, "go together"),
        ({"cert": cert, "key": other_key}, "is not the unencrypted PEM key"),
        ({"ca": key}, "is not a certificate"),
        ({"ca": tmp_path / "none"}, "No such file"),
        ({"cert": cert, "key": key.read_text()}, "not its contents"),
    ]:
        with pytest.raises(stepwell.InvalidArgument, match=complaint):
            stepwell.connect("127.0.0.1:1", **options)


def test_pem_files_as_windows_saves_them_serve(authority, tmp_path, run_cli):
    cert, key, ca = (tmp_path / name for name in ("cert", "key", "ca"))
    for source, target in zip((*authority.issue(), authority.ca), (cert, key, ca), strict=True):
        target.write_bytes(b"\xef\xbb\xbf" + source.read_bytes().replace(b"\n", b"\r\n"))
    with stepwell.serve(tls_cert=cert, tls_key=key, tls_client_ca=ca) as server:
        train_a_step(stepwell.connect(server.address, ca=ca, cert=cert, key=key))
        assert run_cli(server.address, "status", ca=ca, cert=cert, key=key).returncode == 0


def test_a_key_that_is_too_short_for_tls_is_named(tmp_path):
    cert, key = tmp_path / "weak.crt", tmp_path / "weak.key"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:512", "-nodes", "-subj", "/CN=weak"]
    subprocess.run([*request, "-out", cert, "-keyout", key], check=True, capture_output=True)
    with pytest.raises(stepwell.Unavailable, match=r"weak\.crt.*too small"):
        stepwell.serve(tls_cert=cert, tls_key=key)
