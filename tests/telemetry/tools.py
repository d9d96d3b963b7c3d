"""A real Prometheus and a real browser, which reach nothing but loopback."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from tests.cluster import private_address
from tests.python.waiting import PATIENCE

ROOT = Path(__file__).resolve().parents[2]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tool(name):
    path = shutil.which(name)
    assert path, f"{name} is not on PATH; run scripts/setup --extras"
    return path


def get(address, path):
    with _opener.open(f"http://{address}{path}", timeout=PATIENCE) as response:
        return response.read().decode()


def until(condition, seconds=PATIENCE):
    """The first true value of `condition()`, which may fail an assertion or to connect first."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            value = condition()
            assert value, "the condition never held"
            return value
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)


@contextlib.contextmanager
def _running(command, log):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as child:
        try:
            yield
        finally:
            child.terminate()


@contextlib.contextmanager
def prometheus(folder, targets):
    """Scrapes `targets` as the job "stepwell". Yields a function from a query to its series."""
    address = private_address()
    config = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "stepwell", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(config))
    command = [
        tool("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        answer = get(address, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return json.loads(answer)["data"]["result"]

    with _running(command, folder / "prometheus.log"):
        until(lambda: get(address, "/-/ready"))
        yield query


class Browser:
    """The little of WebDriver that the tests need."""

    def __init__(self, driver, profile):
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
        flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        flags += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*"]
        flags += ["--disable-dev-shm-usage", "--hide-scrollbars", f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # Chromium does not start as root otherwise.
        wanted = {
            "goog:chromeOptions": {"binary": tool("chromium"), "args": flags},
            "acceptInsecureCerts": True,  # It knows none of the authorities that tests make.
            "goog:loggingPrefs": {"browser": "WARNING"},
        }
        self._url = f"http://{driver}/session"
        self._url += "/" + self._call("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def _call(self, path, method="POST", **body):
        data = json.dumps(body).encode() if method == "POST" else None
        request = urllib.request.Request(self._url + path, data, method=method)
        try:
            with _opener.open(request, timeout=60) as response:
                return json.load(response)["value"]
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from None

    def _devtools(self, command, **params):
        return self._call("/goog/cdp/execute", cmd=command, params=params)

    def open(self, url):
        self._call("/url", url="about:blank")
        self.complaints()
        self._call("/url", url=url)

    def run(self, script, *args):
        return self._call("/execute/sync", script=script, args=args)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
        return self.run(script, selector)

    def click(self, selector):
        (element,) = self._call("/element", using="css selector", value=selector).values()
        self._call(f"/element/{element}/click")

    def complaints(self):
        """What the console has warned of since the last call, such as a breach of the policy."""
        return [entry["message"] for entry in self._call("/se/log", type="browser")]

    def prefer(self, scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self._devtools("Emulation.setEmulatedMedia", features=features)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self._devtools("Emulation.setDeviceMetricsOverride", **size)

    def screenshot(self):
        return base64.b64decode(self._call("/screenshot", method="GET"))

    def close(self):
        self._call("", method="DELETE")


@contextlib.contextmanager
def chromium(folder):
    log = folder / "chromedriver.log"
    # It listens on 127.0.0.1, where another test could take a port that was chosen for it.
    with _running([tool("chromedriver"), "--port=0"], log):
        port = until(lambda: re.search(r"successfully on port (\d+)\.", log.read_text()))[1]
        driver = f"127.0.0.1:{port}"
        until(lambda: get(driver, "/status"))
        with contextlib.closing(Browser(driver, folder / "profile")) as browser:
            yield browser
