"""deploy/helm, installed into a real API server. These tests play the kubelet."""

import base64
import json
import os
import re
import sys
from pathlib import Path

import pytest

from tests.deploy.containers import assert_example_trained
from tests.deploy.kubernetes import ApiServer
from tests.deploy.programs import ROOT

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/stepwell"
EVERYTHING = "--set=shards=3,example.enabled=true,serviceMonitor.enabled=true"
NAMESPACE = "--namespace=training"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    api = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    try:
        api.start()
        crd = Path(__file__).with_name("servicemonitor-crd.yaml")
        api.kubectl("create", "--filename", crd)
        api.kubectl("wait", "--for=condition=Established", "--filename", crd)
        api.kubectl("create", "namespace", "training")
        api.kubectl("label", "namespace", "training", "pod-security.kubernetes.io/warn=restricted")
        yield api
    finally:
        api.stop()


def objects(api, release):
    """Those of a release, by kind and name, as the API server holds them."""
    manifest = api.helm("get", "manifest", release, NAMESPACE)
    found = json.loads(api.kubectl("get", NAMESPACE, "-o=json", "--filename=-", input=manifest))
    return {(item["kind"], item["metadata"]["name"]): item for item in found["items"]}


def secrets(api, release):
    found = objects(api, release).items()
    return {name: item["data"] for (kind, name), item in found if kind == "Secret"}


@pytest.fixture(scope="module")
def installed(api):
    api.helm("install", "ps", CHART, NAMESPACE, EVERYTHING)
    return objects(api, "ps")


def make_pod(network, name, image, template, fields, installed, folder):
    """Returns the container of a pod and its arguments. `fields` is the downward API."""
    (spec,) = template["spec"]["containers"]
    security = template["spec"]["securityContext"]
    env = {
        e["name"]: e.get("value") or fields[e["valueFrom"]["fieldRef"]["fieldPath"]]
        for e in spec["env"]
    }
    sources = {volume["name"]: volume["secret"] for volume in template["spec"]["volumes"]}
    volumes = {}
    for mount in spec["volumeMounts"]:
        volume = folder / name / mount["name"]
        volume.mkdir(parents=True)
        volume.chmod(0o770)
        if source := sources.get(mount["name"]):
            for key, value in installed["Secret", source["secretName"]]["data"].items():
                (volume / key).write_bytes(base64.b64decode(value))
                (volume / key).chmod(source["defaultMode"])
        for path in volume, *volume.iterdir():
            os.chown(path, 0, security["fsGroup"])
        volumes[mount["mountPath"]] = (volume, mount.get("readOnly"))
    args = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], a) for a in spec.get("args", [])]
    user = f"{security['runAsUser']}:{security['runAsGroup']}"
    return network.container(name, image, env=env, volumes=volumes, user=user), args


def get(pod, port, path):
    """Asks over plain HTTP and without a token, as the kubelet and Prometheus do."""
    script = "import sys, http.client as h; c = h.HTTPConnection('127.0.0.1', int(sys.argv[1]));"
    script += "c.request('GET', sys.argv[2]); r = c.getresponse(); print(r.status, r.read())"
    return pod.host.run(sys.executable, "-c", script, port, path)


@pytest.mark.parametrize(
    "values",
    [
        "--set=shards=1",
        EVERYTHING,
        "--set=secrets.generate=false,storage.className=fast,flags.threads=4,nodeSelector.disk=ssd,"
        "imagePullSecrets[0].name=pull,tolerations[0].operator=Exists",
    ],
)
def test_the_api_server_accepts_it_without_a_warning(api, values):
    api.helm("lint", "--strict", "--kube-version=1.28.0", CHART, values)
    longest_name = "r" * 53
    rendered = api.helm("template", longest_name, CHART, NAMESPACE, values)

    strictly = ["--dry-run=server", "--validate=strict"]
    api.kubectl("create", NAMESPACE, *strictly, "--filename=-", input=rendered)


@pytest.mark.parametrize("misspelt", ["shard=3", "storage.class=fast", "example.image.name=x"])
def test_an_unknown_value_is_refused(api, misspelt):
    with pytest.raises(AssertionError, match=r"(?i)additional propert"):
        api.helm("template", "ps", CHART, f"--set={misspelt}")


def test_selectors_take_the_servers_and_not_the_workers(installed):
    def selects(selector, labelled):
        return selector.items() <= labelled["metadata"]["labels"].items()

    service = installed["Service", "ps-stepwell"]
    budget = installed["PodDisruptionBudget", "ps-stepwell"]
    for selector in service["spec"]["selector"], budget["spec"]["selector"]["matchLabels"]:
        assert selects(selector, installed["StatefulSet", "ps-stepwell"]["spec"]["template"])
        assert not selects(selector, installed["Job", "ps-stepwell-example-1"]["spec"]["template"])
    monitor = installed["ServiceMonitor", "ps-stepwell"]["spec"]
    assert selects(monitor["selector"]["matchLabels"], service)
    assert monitor["endpoints"][0]["port"] in {port["name"] for port in service["spec"]["ports"]}


def test_an_upgrade_keeps_the_secrets_and_the_number_of_shards(api, installed):
    api.helm("install", "kept", CHART, NAMESPACE, EVERYTHING)
    first = secrets(api, "kept")
    assert first["kept-stepwell-admin"] != installed["Secret", "ps-stepwell-admin"]["data"]

    api.helm("upgrade", "kept", CHART, NAMESPACE, EVERYTHING, "--set=example.image.tag=next")

    assert secrets(api, "kept") == first
    with pytest.raises(AssertionError, match="shards is fixed at 3"):
        api.helm("upgrade", "kept", CHART, NAMESPACE, "--set=shards=4")


def test_a_deleted_token_is_replaced(api):
    api.helm("install", "leak", CHART, NAMESPACE)
    old = secrets(api, "leak")
    api.kubectl("delete", "secret", "leak-stepwell-worker", NAMESPACE)

    api.helm("upgrade", "leak", CHART, NAMESPACE)

    new = secrets(api, "leak")
    tokens = base64.b64decode(new["leak-stepwell-server"]["tokens"])
    assert base64.b64decode(old["leak-stepwell-worker"]["token"]) not in tokens
    assert base64.b64decode(new["leak-stepwell-worker"]["token"]) + b" write" in tokens
    assert new["leak-stepwell-admin"] == old["leak-stepwell-admin"]


def test_the_example_trains_on_three_shards(installed, network, built_images, tmp_path):
    def make_pods(name, count, image, template, field):
        return [
            make_pod(network, name.format(i), image, template, {field: str(i)}, installed, tmp_path)
            for i in range(count)
        ]

    servers = installed["StatefulSet", "ps-stepwell"]["spec"]
    job = installed["Job", "ps-stepwell-example-1"]["spec"]
    host = f"ps-stepwell-{{}}.{servers['serviceName']}.training.svc.cluster.local"
    label = "metadata.labels['apps.kubernetes.io/pod-index']"
    shards = make_pods(host, servers["replicas"], built_images[0], servers["template"], label)
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    workers = make_pods("worker-{}", job["completions"], built_images[1], job["template"], index)

    (spec,) = servers["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    for shard, args in shards:
        shard.start(*args).wait_until(shard.is_healthy, "a shard")
        for kind in "startup", "liveness", "readiness":
            probe = spec[f"{kind}Probe"]["httpGet"]
            assert get(shard, ports[probe["port"]], probe["path"]).startswith("200")

    assert_example_trained([worker.start(*args) for worker, args in workers])

    last, _ = shards[-1]
    status = json.loads(last.exec("stepwell", "status", "--json").stdout)
    assert [shard["problem"] for shard in status["shards"]] == ["", "", ""]
    assert all(status["models"][0]["shard_bytes"])
    (endpoint,) = installed["ServiceMonitor", "ps-stepwell"]["spec"]["endpoints"]
    assert "stepwell_model_step" in get(shards[0][0], ports[endpoint["port"]], endpoint["path"])
    for shard, _ in shards:
        shard.process.terminate()
    assert [shard.wait() for shard, _ in shards] == [0, 0, 0]
