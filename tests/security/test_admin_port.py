"""What the admin port shows to whom, and where it listens."""

import re
import ssl
import subprocess

import pytest

import stepwell
from tests.security.admin import get
from tests.security.own_network import FAR, in_own_network
from tests.security.secrets import TOKENS, train_a_step

_WITHOUT_IPV6 = """
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

int socket(int family, int type, int protocol) {
  if (family != AF_INET6) return syscall(SYS_socket, family, type, protocol);
  errno = EAFNOSUPPORT;
  return -1;
}
"""


def models_in_metrics(address, **options):
    response = get(address, "/metrics", **options)
    assert response.status == 200
    assert "\nstepwell_ready 1\n" in response.text
    assert "\nstepwell_disk_free_bytes " in response.text
    return set(re.findall(r"team-\w/m", response.text))


def test_metrics_show_only_the_models_that_the_token_may_read(new_cluster, tokens_file):
    cluster = new_cluster(2, tokens=tokens_file).start()
    for name in ("team-a/m", "team-b/m"):
        train_a_step(stepwell.connect(cluster.address, token=TOKENS["write"], timeout=60), name)

    for address in (server.admin_address for server in cluster.servers):
        assert models_in_metrics(address) == set()
        assert models_in_metrics(address, token=TOKENS["admin team-a/"]) == {"team-a/m"}
        assert models_in_metrics(address, token=TOKENS["read"]) == {"team-a/m", "team-b/m"}
        for wrong in ("not-a-token-of-this-server", TOKENS["peer"]):
            assert get(address, "/metrics", token=wrong).status == 401


@in_own_network
def test_no_token_is_taken_or_asked_for_in_clear_off_loopback(authority, tokens_file):
    cert, key = authority.issue(f"{FAR}:0", "127.0.0.1:0")
    flags = {"tls_cert": cert, "tls_key": key, "tokens": tokens_file, "admin": "[::]:7451"}
    far, token = f"{FAR}:7451", TOKENS["admin"]
    with stepwell.serve(**flags, insecure=True) as server:
        train_a_step(stepwell.connect(server.address, ca=authority.ca, token=token), "team-a/m")

        for path in ("/", "/status.json", "/metrics"):
            assert get(far, path, token=token).status == 403
            assert get(far, path, token=token, ca=authority.ca).status == 200
            assert get("127.0.0.1:7451", path, token=token).status == 200
        assert get(far, "/").getheader("WWW-Authenticate") is None
        assert get(far, "/", ca=authority.ca).getheader("WWW-Authenticate")
        assert get(far, "/readyz").status == 200
        assert models_in_metrics(far) == set()

    with stepwell.serve(tokens=tokens_file, admin=far, insecure=True):  # There is no other way.
        assert get(far, "/", token=token).status == 200


@in_own_network
def test_without_tokens_an_exposed_port_needs_a_clients_certificate(authority, stranger):
    cert, key = authority.issue(f"{FAR}:0", "127.0.0.1:0")
    flags = {"tls_cert": cert, "tls_key": key, "tls_client_ca": authority.ca}
    far, ca, own = f"{FAR}:7451", authority.ca, authority.issue()
    with stepwell.serve(**flags, admin=far, insecure=True) as server:
        train_a_step(stepwell.connect(server.address, ca=ca, cert=own[0], key=own[1]), "team-a/m")

        assert models_in_metrics(far) == models_in_metrics(far, ca=ca) == set()
        assert models_in_metrics(far, ca=ca, identity=own) == {"team-a/m"}
        assert get(far, "/").status == get(far, "/", ca=ca).status == 403
        assert get(far, "/", ca=ca, identity=own).status == 200
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get(far, "/", ca=ca, identity=stranger.issue())


@in_own_network
def test_both_ports_fall_back_to_ipv4_on_a_kernel_without_ipv6(tmp_path, monkeypatch):
    library = tmp_path / "without_ipv6.so"
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(build, input=_WITHOUT_IPV6, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))

    with stepwell.serve(listen="[::]:7450", admin="[::]:7451", insecure=True):
        assert get(f"{FAR}:7451", "/readyz").status == 200
        assert stepwell.connect(f"{FAR}:7450").status().models == {}
        with pytest.raises(ConnectionRefusedError):
            get("[::1]:7451", "/readyz")
    with pytest.raises(stepwell.Unavailable, match="cannot listen"):
        stepwell.serve(admin="[::1]:7451")
