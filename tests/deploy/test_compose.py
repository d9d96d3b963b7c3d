"""deploy/compose, as Compose itself reads it. Its services run in containers.py, not in Docker."""

import json
import subprocess
from pathlib import Path

import pytest

import stepwell
from tests.cluster import private_address
from tests.deploy.containers import assert_example_trained
from tests.deploy.programs import ROOT, TOOLS, run
from tests.security.secrets import train_a_step
from tests.telemetry.tools import get, until

pytestmark = pytest.mark.slow


def read_services(*profiles):
    compose = [TOOLS / "docker-compose", "--file", ROOT / "deploy/compose/compose.yaml"]
    compose += [f"--profile={profile}" for profile in profiles]
    text = run(*compose, "config", "--format", "json").replace("$$", "$")
    return json.loads(text)["services"]


@pytest.fixture(scope="module")
def services():
    return read_services("cli", "standby")


def make_container(network, name, service, image):
    def source(volume):
        if volume["type"] == "bind":
            return volume["source"]
        return network.volume(volume["source"], image, volume["target"])

    volumes = {v["target"]: (source(v), v.get("read_only")) for v in service["volumes"]}
    return network.container(name, image, env=service.get("environment"), volumes=volumes)


@pytest.fixture
def create(services, network, server_image, worker_image):
    """Makes the container of a service, given its name."""

    def make(name):
        service = services[name]
        assert service["build"]["context"] == str(ROOT)
        image = {"server": server_image, "worker": worker_image}[service["build"]["target"]]
        return make_container(network, name, service, image)

    return make


def start(container, service):
    return container.start(*service.get("command") or [], entrypoint=service.get("entrypoint"))


def mounted(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


def test_ports_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_the_profile_adds_a_standby_and_publishes_no_port(services):
    added = services.keys() - read_services("cli").keys()
    assert added == {"etcd", "standby", "standby-setup"}
    assert not any("ports" in services[name] for name in added)


def test_every_client_with_a_token_has_tls(services):
    variables = {name: service.get("environment", {}) for name, service in services.items()}
    clients = {name for name, found in variables.items() if "STEPWELL_TOKEN_FILE" in found}
    assert clients == {"worker-0", "worker-1", "cli"}
    assert all(variables[name]["STEPWELL_CA"] for name in clients)


def test_prometheus_scrapes_the_models_with_its_token(services, tmp_path):
    service = services["prometheus"]
    for target, source in mounted(service).items():
        (tmp_path / Path(target).name).symlink_to(source)
    secrets = tmp_path / "made"
    run(ROOT / "deploy/bin/stepwell-secrets", secrets, "server")
    (volume,) = (v for v in service["volumes"] if v["source"] == "metrics-secrets")
    (tmp_path / Path(volume["target"]).relative_to("/etc/prometheus")).symlink_to(
        secrets / "metrics"
    )
    assert "rules found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")

    files = {"tls_cert": "tls.crt", "tls_key": "tls.key", "tokens": "tokens"}
    with stepwell.serve(**{k: secrets / "server" / v for k, v in files.items()}) as server:
        worker = {"ca": secrets / "worker/ca.crt", "token_file": secrets / "worker/token"}
        train_a_step(stepwell.connect(server.address, **worker))
        config = (tmp_path / "prometheus.yml").read_text()
        config = config.replace("server:7451", server.admin_address).replace(": 5s", ": 1s")
        config = config.replace("standby:7451", private_address())
        (tmp_path / "here.yml").write_text(config)
        address = private_address()
        command = ["prometheus", "--config.file=here.yml", f"--web.listen-address={address}"]
        with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=tmp_path) as prometheus:
            try:
                until(
                    lambda: '"model":"m"' in get(address, "/api/v1/query?query=stepwell_model_step")
                )
            finally:
                prometheus.terminate()


def test_grafana_is_given_the_dashboard(services):
    files = mounted(services["grafana"])
    home = services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]

    assert all(source.is_file() for source in files.values())
    assert json.loads(files[home].read_text())["panels"]
    provider = files["/etc/grafana/provisioning/dashboards/stepwell.yml"].read_text()
    assert f"path: {Path(home).parent}\n" in provider


def test_secrets_are_private_and_made_once(services, create, tmp_path):
    def generate():
        secrets = start(create("secrets"), services["secrets"])
        assert secrets.wait() == 0, secrets.log()
        return {path: path.read_text() for path in tmp_path.glob("*-secrets/*")}

    first = generate()

    assert len(first) == 11
    for path in first:
        for_prometheus = path.parent.name == "metrics-secrets"
        assert path.stat().st_mode & 0o077 == (0o040 if for_prometheus else 0)
        assert [str(path.stat().st_gid)] == services["prometheus"]["group_add"]
    assert generate() == first


def test_the_workers_train_through_a_restart_of_the_server(services, create):
    assert start(create("secrets"), services["secrets"]).wait() == 0
    server, cli = start(create("server"), services["server"]), create("cli")
    server.wait_until(server.is_healthy, "the health check")
    assert cli.exec("env", "-u", "STEPWELL_TOKEN_FILE", "stepwell", "status").returncode == 1

    workers = [start(create(name), services[name]) for name in ("worker-0", "worker-1")]
    workers[0].wait_until(lambda: cli.step() >= 100, "100 steps")
    assert server.stop() == 0
    start(server, services["server"])

    assert_example_trained(workers)
    assert cli.exec("stepwell", "checkpoint", "fashion-mnist", "done").returncode == 0
    assert workers[0].exec("stepwell", "delete", "fashion-mnist", "--yes").returncode == 1
    assert cli.step() == 1872


def test_a_standby_joins_a_server_that_has_data_and_takes_over(services, network, stand_in_image):
    def make(name):
        return make_container(network, name, services[name], stand_in_image)

    def start_server(container, name):
        # So that no stall of this machine has the standby dropped.
        service = services[name]
        return start(container, service | {"command": [*service["command"], "--lease=30s"]})

    assert start(make("secrets"), services["secrets"]).wait() == 0
    server, cli = start(make("server"), services["server"]), make("cli")
    server.wait_until(server.is_healthy, "the server")
    cli.stepwell("import", "m", "/opt/m.safetensors")

    setup = start(make("standby-setup"), services["standby-setup"])
    assert setup.wait() == 0, setup.log()
    make("etcd").start(entrypoint=services["etcd"]["command"])
    standby = start_server(make("standby"), "standby")
    standby.wait_until(lambda: "Waiting for one of server:7451" in standby.log(), "the script")
    assert server.stop() == 0
    start_server(server, "server")
    standby.wait_until(standby.is_healthy, "the standby to be in sync")

    assert server.stop() == 0
    both = "--address=server:7450,standby:7450"
    standby.wait_until(lambda: cli.exec("stepwell", both, "checkpoints", "m").returncode == 0, "m")
    status = json.loads(cli.stepwell(both, "status", "--json"))
    assert [model["global_step"] for model in status["models"]] == [3]
