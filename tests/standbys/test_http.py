"""The server's HTTP client, and the Lease arbiter on it, against a server that misbehaves."""

import contextlib
import http.server
import json
import ssl
import threading

import pytest

from tests.cluster import private_address
from tests.security.secrets import Authority
from tests.standbys.arbiter_driver import fails
from tests.standbys.arbiter_driver import new_driver as new_driver

HANG_UP, SILENCE = "hang up", "silence"
LEASE = json.dumps({"kind": "Lease", "metadata": {"resourceVersion": "7"}})


class Scripted(http.server.BaseHTTPRequestHandler):
    """Notes each request, and gives the next of its server's answers."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append((self.command, self.path, body))
        self.server.clients.add(self.client_address)
        answer = self.server.answers.pop(0)
        if answer == SILENCE:
            self.rfile.read()
        if answer in (HANG_UP, SILENCE):
            self.close_connection = True
            return
        code, text = answer
        self.send_response(code)
        self.send_header("Content-Length", len(text))
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(text.encode())

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted():
    """Starts a server with those answers. Given an Authority, it uses TLS."""

    def start(*answers, authority=None):
        host = private_address().split(":")[0]
        server = stack.enter_context(http.server.ThreadingHTTPServer((host, 0), Scripted))
        server.answers, server.requests, server.clients = list(answers), [], set()
        server.address = f"{host}:{server.server_address[1]}"
        server.url = f"{'https' if authority else 'http'}://{server.address}"
        if authority:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*authority.issue(server.address))
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def driver(new_driver):
    return new_driver()


@pytest.fixture
def lease_on(scripted, new_driver, tmp_path):
    """Returns an API server with those answers, and an arbiter that uses it."""

    def start(*answers):
        authority = Authority(tmp_path)
        server = scripted(*answers, authority=authority)
        host, port = server.address.split(":")
        (tmp_path / "token").write_text("token")
        driver = new_driver({"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": port})
        files = {"arbiter_ca": authority.ca, "arbiter_credentials": tmp_path / "token"}
        return server, driver.open("k8s://space/name", **files)

    return start


def test_every_method_uses_one_connection_and_no_redirect(scripted, driver):
    requests = [("PUT", "/a/../b", "x\0" * 600_000), ("GET", "/?q=1", ""), ("POST", "/", "")]
    requests += [("HEAD", "/", ""), ("DELETE", "/%2F", "")]
    server = scripted(*[(302, "moved")] * len(requests))

    for method, path, body in requests:
        code, headers, text = driver.send(server.url + path, method=method, body=body)
        assert (code, headers["location"]) == (302, "/elsewhere")
        assert text == ("" if method == "HEAD" else "moved")

    assert server.requests == requests
    assert len(server.clients) == 1


def test_loopback_goes_through_no_proxy(scripted, new_driver):
    server, proxy = scripted((200, "direct")), scripted((200, "proxied"))

    assert new_driver({"http_proxy": proxy.url}).send(server.url)[2] == "direct"


def test_an_answer_has_a_limit(scripted, driver):
    server = scripted((200, "x" * 10), (200, "x" * 11))

    assert driver.send(server.url, most_response_bytes=10)[2] == "x" * 10
    with fails("UNAVAILABLE", "over 10 B"):
        driver.send(server.url, most_response_bytes=10)


@pytest.mark.parametrize(
    ("limit", "code"),
    [("timeout", "UNAVAILABLE"), ("stall", "UNAVAILABLE"), ("cancel_after", "CANCELLED")],
)
def test_silence_ends_a_request(scripted, driver, limit, code):
    with fails(code):
        driver.send(scripted(SILENCE).url, **{limit: 0.1})


def test_only_the_chosen_authority_is_trusted(scripted, new_driver, tmp_path):
    (tmp_path / "other").mkdir()
    ours, other = Authority(tmp_path), Authority(tmp_path / "other")
    server = scripted((200, "by flag"), (200, "by variable"), authority=ours)
    driver = new_driver({"SSL_CERT_FILE": str(ours.ca)})

    with fails("PERMISSION_DENIED", "certificate"):
        new_driver().send(server.url)
    with fails("PERMISSION_DENIED", "certificate"):
        driver.send(server.url, ca=other.ca)
    with fails("INVALID_ARGUMENT", "absent"):
        driver.send(server.url, ca=tmp_path / "absent")
    assert new_driver().send(server.url, ca=ours.ca)[2] == "by flag"
    assert driver.send(server.url)[2] == "by variable"


def test_a_bad_request_is_not_sent(scripted, driver, tmp_path):
    server = scripted()
    (tmp_path / "file").touch()

    for url in [(tmp_path / "file").as_uri(), f"{server.url}/a b", ""]:
        with fails("INVALID_ARGUMENT"):
            driver.send(url)
    with fails("INVALID_ARGUMENT", "control character"):
        driver.send(server.url, headers=["A: b\r\nC: d"])
    assert server.requests == []


def test_a_swap_whose_answer_is_lost_is_not_sent_again(lease_on):
    server, arbiter = lease_on((200, LEASE), HANG_UP, (409, "{}"))

    with fails("UNAVAILABLE", "closed before the answer"):
        arbiter.swap("7", "text")

    assert [method for method, _, _ in server.requests] == ["GET", "PUT"]


def test_a_strange_answer_is_never_taken_for_no_record(lease_on):
    answers = {
        (404, "<html>Not here</html>"): "INVALID_ARGUMENT",
        (404, '{"kind": "Status", "details": {}}'): "INVALID_ARGUMENT",
        (200, "<html>Welcome</html>"): "INVALID_ARGUMENT",
        (200, '{"kind": "Lease", "metadata": [1]}'): "INVALID_ARGUMENT",
        (307, ""): "INVALID_ARGUMENT",
        (429, "{}"): "UNAVAILABLE",
        (504, '{"message": 5}'): "UNAVAILABLE",
    }
    _, arbiter = lease_on(*answers)

    for code in answers.values():
        with fails(code, "k8s://space/name-0"):
            arbiter.read()
