"""A real S3 server on loopback, and a relay in front of it that a test can make misbehave."""

import contextlib
import hashlib
import hmac
import http.client
import http.server
import secrets
import ssl
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, urlencode, urlsplit
from xml.etree import ElementTree

from tests.arbiters import Daemon
from tests.cluster import private_address
from tests.deploy.programs import ROOT
from tests.python.waiting import PATIENCE

MINIO = ROOT / ".cache" / "s3-tools" / "bin" / "minio"
BUCKET = "backups"
REGION = "us-east-1"


def _exchange(address, method, target, body, headers):
    with contextlib.closing(http.client.HTTPConnection(address, timeout=PATIENCE)) as connection:
        connection.request(method, target, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.read(), dict(answer.getheaders())


class Minio(Daemon):
    """It has one bucket, BUCKET."""

    def __init__(self, folder):
        assert MINIO.exists(), "MinIO is missing; run scripts/setup --extras"
        self.address = private_address()
        self.access_key, self.secret_key = "tester", f"s/{secrets.token_hex()}+"
        settings = [f"MINIO_ROOT_USER={self.access_key}", f"MINIO_ROOT_PASSWORD={self.secret_key}"]
        settings += [f"HOME={folder}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
        command = [MINIO, "server", "--quiet", "--address", self.address, folder / "data"]
        super().__init__(["env", *settings, *command], folder / "log")

    def start(self):
        super().start()
        self.wait_until(lambda: self.call("PUT", "")[0] in (200, 409))

    def call(self, method, key, query=None, body=b"", service="s3"):
        """Returns the code, the body and the headers of the answer to a signed request."""
        path = quote(f"/{BUCKET}/{key}") if service == "s3" else "/"
        query = urlencode(sorted((query or {}).items()), quote_via=quote)
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        digest = hashlib.sha256(body).hexdigest()
        headers = {"host": self.address, "x-amz-content-sha256": digest, "x-amz-date": now}
        names = ";".join(headers)
        lines = [method, path, query, *map(":".join, headers.items()), "", names, digest]
        scope = f"{now[:8]}/{REGION}/{service}/aws4_request"
        hashed = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{self.secret_key}".encode()
        for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashed}"]:
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        if service != "s3":
            headers["content-type"] = "application/x-www-form-urlencoded"
        return _exchange(self.address, method, f"{path}?{query}", body, headers)

    def _texts(self, tag, *call, **options):
        code, body, _ = self.call(*call, **options)
        assert code == 200, body
        return [each.text for each in ElementTree.fromstring(body).iterfind(f".//{{*}}{tag}")]

    def keys(self, prefix):
        return self._texts("Key", "GET", "", {"list-type": "2", "prefix": prefix})

    def open_uploads(self, key):
        return self._texts("UploadId", "GET", "", {"uploads": "", "prefix": key})

    def temporary_credentials(self):
        """As the lines of a profile."""
        form = b"Action=AssumeRole&Version=2011-06-15"
        code, body, _ = self.call("POST", "", body=form, service="sts")
        assert code == 200, body
        tags = {"access_key_id": "AccessKeyId", "secret_access_key": "SecretAccessKey"}
        tags["session_token"] = "SessionToken"
        answer = ElementTree.fromstring(body)
        return "".join(f"aws_{k} = {answer.findtext(f'.//{{*}}{v}')}\n" for k, v in tags.items())


@dataclass
class Request:
    method: str
    path: str
    query: dict


def error(code, name):
    """An answer for a Relay's `handle` to give."""
    return code, f"<Error><Code>{name}</Code><Message>On purpose.</Message></Error>".encode(), {}


class Relay(http.server.ThreadingHTTPServer):
    """Answers with `handle(request, forward)`, or hangs up if that is None. `forward()` gives the
    S3 server's answer. `identity` is a certificate and its key, for TLS."""

    def __init__(self, minio, identity=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.minio = minio
        self.handle = lambda request, forward: forward()
        self.url = f"{'https' if identity else 'http'}://127.0.0.1:{self.server_port}"
        if identity:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(*identity)
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.socket.close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        del self.headers["Expect"]
        url = urlsplit(self.path)
        request = Request(self.command, url.path, dict(parse_qsl(url.query, True)))
        address = self.server.minio.address
        answer = self.server.handle(
            request, lambda: _exchange(address, self.command, self.path, body, dict(self.headers))
        )
        if answer is None:
            self.close_connection = True
            return
        code, text, headers = answer
        self.send_response_only(code)
        for name, value in (headers | {"Content-Length": len(text)}).items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = do_POST = do_DELETE = relay
