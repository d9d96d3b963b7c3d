"""deploy/helm, installed into a real API server. These tests play the kubelet."""

import base64
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.containers import Namespace, assert_example_trained
from tests.deploy.images import SERVICE_ACCOUNT
from tests.deploy.kubernetes import ApiServer
from tests.deploy.programs import ROOT, run, wait_until

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy/helm/stepwell"
EVERYTHING = "--set=shards=3,example.enabled=true,serviceMonitor.enabled=true"
NAMESPACE = "--namespace=training"
API_HOST = "kubernetes.default.svc"
POD_INDEX = "metadata.labels['apps.kubernetes.io/pod-index']"
_SCRAPE = """
import http.client, socket, ssl, sys
port, name, path, token = sys.argv[1:]
context = ssl.create_default_context(cadata=sys.stdin.read())
context.verify_flags &= ~ssl.VERIFY_X509_STRICT
connection = http.client.HTTPConnection(name)
plain = socket.create_connection(("127.0.0.1", int(port)))
connection.sock = context.wrap_socket(plain, server_hostname=name)
connection.request("GET", path, headers={"Authorization": "Bearer " + token})
print(connection.getresponse().read())
"""


@contextlib.contextmanager
def running_api(folder):
    api = ApiServer(folder)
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


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with running_api(tmp_path_factory.mktemp("kubernetes")) as api:
        yield api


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


def container(workload):
    (spec,) = workload["spec"]["template"]["spec"]["containers"]
    return spec


def render(api, *values):
    """The objects that `helm template` makes, by kind."""
    manifest = api.helm("template", "ps", CHART, *values)
    as_json = ["--dry-run=client", "-o=jsonpath={@}{'\\n'}"]
    lines = api.kubectl("create", *as_json, "--filename=-", input=manifest).splitlines()
    return {item["kind"]: item for item in map(json.loads, lines)}


def expand(words, env):
    """As the kubelet does."""
    return [re.sub(r"\$\$|\$\((\w+)\)", lambda f: env[f[1]] if f[1] else "$", w) for w in words]


def make_pod(network, name, image, template, fields, installed, folder, account=None):
    """Returns the container of a pod and its arguments. `fields` is the downward API.

    Volumes outlive it, in `folder`. `account` is a folder with a service account's files.
    """
    (spec,) = template["spec"]["containers"]
    security = template["spec"]["securityContext"]
    env = {
        e["name"]: e.get("value") or fields[e["valueFrom"]["fieldRef"]["fieldPath"]]
        for e in spec["env"]
    }
    for source in spec.get("envFrom", []):
        env |= installed["ConfigMap", source["configMapRef"]["name"]]["data"]
    sources = {volume["name"]: volume for volume in template["spec"]["volumes"]}
    volumes = {}
    if template["spec"]["automountServiceAccountToken"]:
        volumes[SERVICE_ACCOUNT] = (account, True)
        env |= {"KUBERNETES_SERVICE_HOST": API_HOST, "KUBERNETES_SERVICE_PORT": "6443"}
    for mount in spec["volumeMounts"]:
        claim = sources.get(mount["name"], {}).get("persistentVolumeClaim")
        volume = folder / claim["claimName"] if claim else folder / name / mount["name"]
        volumes[mount["mountPath"]] = (volume, mount.get("readOnly"))
        if volume.exists():
            continue
        volume.mkdir(parents=True)
        volume.chmod(0o770)
        if source := sources.get(mount["name"], {}).get("secret"):
            for key, value in installed["Secret", source["secretName"]]["data"].items():
                (volume / key).write_bytes(base64.b64decode(value))
                (volume / key).chmod(source["defaultMode"])
        for path in volume, *volume.iterdir():
            os.chown(path, 0, security["fsGroup"])
    args = expand(spec.get("args", []), env)
    user = f"{security['runAsUser']}:{security['runAsGroup']}"
    return network.container(name, image, env=env, volumes=volumes, user=user), args


def create_pod(api, name, servers, account):
    pod = servers["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"]["name"] = name
    pod["spec"]["volumes"].append({"name": "data", "emptyDir": {}})
    pod["spec"]["serviceAccountName"] = account
    api.kubectl("create", NAMESPACE, "--filename=-", input=json.dumps(pod))


def report(api, kind, name, **status):
    patch = ["--subresource=status", "--type=merge", "--patch", json.dumps({"status": status})]
    api.kubectl("patch", NAMESPACE, kind, name, *patch)


def report_ready(api, pod, ready):
    report(api, "pod", pod, phase="Running", conditions=[{"type": "Ready", "status": str(ready)}])


def evict(api, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/training/pods/{pod}/eviction"
    return api.kubectl("create", "--raw", path, "--filename=-", input=json.dumps(eviction))


def get(namespace, port, path, host="127.0.0.1"):
    """Asks over plain HTTP and without a token, as the kubelet does."""
    script = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[3], int(sys.argv[1]));"
    script += "c.request('GET', sys.argv[2]); r = c.getresponse(); print(r.status, r.read())"
    return namespace.run(sys.executable, "-c", script, port, path, host)


def scrape(namespace, port, installed):
    """Asks as the ServiceMonitor tells Prometheus to."""

    def secret(reference):
        data = installed["Secret", reference["name"]]["data"]
        return base64.b64decode(data[reference["key"]]).decode()

    (endpoint,) = installed["ServiceMonitor", "ps-stepwell"]["spec"]["endpoints"]
    assert endpoint["scheme"] == "https"
    tls, token = endpoint["tlsConfig"], secret(endpoint["authorization"]["credentials"])
    arguments = [port, tls["serverName"], endpoint["path"], token]
    return namespace.run(
        sys.executable, "-c", _SCRAPE, *arguments, input=secret(tls["ca"]["secret"])
    )


@pytest.mark.parametrize(
    "values",
    [
        "--set=shards=1",
        EVERYTHING,
        f"{EVERYTHING},copies=3,minCopies=2,backup.to=s3://b/p,backup.credentialsSecret=s3,"
        "backup.claim=nfs,restore.from=/backups/old,restore.backup=b,"
        "disruptionBudget.maxUnavailable=50%",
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


@pytest.mark.parametrize("image", ["image", "example.image"])
@pytest.mark.parametrize("tag", ["20270101", "1.10"])
def test_a_tag_is_kept_as_written_or_refused(api, image, tag):
    found = render(api, EVERYTHING, f'--set-json={image}.tag="{tag}"')
    workload = found["StatefulSet" if image == "image" else "Job"]
    assert container(workload)["image"].split(":")[1] == tag
    with pytest.raises(AssertionError, match=r"tag.*string"):
        render(api, EVERYTHING, f"--set-json={image}.tag={tag}")


def test_a_large_number_reaches_the_server_as_written(api):
    flags = '--set-json=flags={"memory-limit": 4294967296, "threads": 4, "idle-after": "2m"}'
    args = container(render(api, flags)["StatefulSet"])["args"]
    assert {"--memory-limit=4294967296", "--threads=4", "--idle-after=2m"} <= set(args)


def test_every_client_with_a_token_has_tls(api, installed):
    for key in ("StatefulSet", "ps-stepwell"), ("Job", "ps-stepwell-example-1"):
        env = {each["name"]: each.get("value") for each in container(installed[key])["env"]}
        assert env["STEPWELL_CA"] == str(Path(env["STEPWELL_TOKEN_FILE"]).with_name("ca.crt"))
    assert "STEPWELL_CA=/secrets/worker/ca.crt" in api.helm("get", "notes", "ps", NAMESPACE)


@pytest.mark.parametrize(
    ("host", "without_the_other_family"),
    [
        ("127.0.0.1", "echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6"),
        ("[::1]", "ip address delete 127.0.0.1/8 dev lo"),
    ],
    ids=["IPv4", "IPv6"],
)
def test_both_ports_answer_in_a_pod_of_one_family(api, tmp_path, host, without_the_other_family):
    args = container(render(api)["StatefulSet"])["args"]
    args = [re.sub(r"=(/secrets|/var/lib)/", f"={tmp_path}/", arg) for arg in args]
    run(ROOT / "deploy/bin/stepwell-secrets", tmp_path, "::1")
    server, ready = Path(os.environ["STEPWELL_SERVER"]), tmp_path / "ready"
    client = [server.with_name("stepwell"), f"--address={host}:7450"]
    client += [f"--ca={tmp_path}/admin/ca.crt", f"--token-file={tmp_path}/admin/token"]

    with contextlib.closing(Namespace()) as pod:
        pod.run("sh", "-c", without_the_other_family)
        with subprocess.Popen([*pod.enter, server, *args, f"--port-file={ready}"]) as process:
            try:
                wait_until(lambda: ready.exists() or process.poll() is not None, "the server")
                assert get(pod, 7451, "/readyz", host.strip("[]")).startswith("200")
                assert json.loads(pod.run(*client, "status", "--json"))["models"] == []
            finally:
                process.terminate()


@pytest.mark.parametrize(("budget", "ready"), [(1, False), (0, False), (0, True)])
def test_the_budget_protects_only_a_ready_pod(api, budget, ready):
    name = f"drain-{budget}-{ready}-stepwell".lower()
    api.helm("install", name, CHART, NAMESPACE, f"--set=disruptionBudget.maxUnavailable={budget}")
    api.kubectl("create", NAMESPACE, "serviceaccount", name)
    create_pod(api, name, objects(api, name)["StatefulSet", name], name)

    # What the kubelet and the disruption controller would say.
    report_ready(api, name, ready)
    counts = {"expectedPods": 1, "currentHealthy": int(ready), "desiredHealthy": 1 - budget}
    report(api, "pdb", name, observedGeneration=1, disruptionsAllowed=0, **counts)

    if ready:
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(api, name)
    else:
        assert json.loads(evict(api, name))["status"] == "Success"


@pytest.mark.parametrize(("shards", "other"), [(1, 3), (3, 2)])
def test_a_tool_that_only_renders_cannot_change_the_number_of_shards(api, shards, other):
    name = f"rendered-{shards}-stepwell"

    def apply(values):
        manifest = api.helm("template", name, CHART, NAMESPACE, f"--set={values}")
        api.kubectl("apply", NAMESPACE, "--filename=-", input=manifest)

    apply(f"shards={shards}")
    apply(f"shards={shards},image.tag=next")
    with pytest.raises(AssertionError, match=r"StatefulSet .* is invalid"):
        apply(f"shards={other}")

    held = json.loads(api.kubectl("get", NAMESPACE, "statefulset", name, "-o=json"))
    assert (held["spec"]["replicas"], container(held)["image"]) == (shards, "stepwell:next")


def test_helm_upgrades_a_release_whose_selector_lacks_the_number_of_shards(api, tmp_path):
    old = shutil.copytree(CHART, tmp_path / "chart")
    template = old / "templates/statefulset.yaml"
    selector = 'include "stepwell.serverSelector" .'
    template.write_text(template.read_text().replace("toYaml $selector", selector))
    api.helm("install", "old", old, NAMESPACE)

    api.helm("upgrade", "old", CHART, NAMESPACE, "--set=image.tag=next")

    servers = objects(api, "old")["StatefulSet", "old-stepwell"]
    assert "stepwell/shards" not in servers["spec"]["selector"]["matchLabels"]
    assert container(servers)["image"] == "stepwell:next"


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


def test_an_upgrade_replaces_only_the_token_of_prometheus(api):
    def lines(found):
        return base64.b64decode(found["scraped-stepwell-server"]["tokens"]).decode().splitlines()

    api.helm("install", "scraped", CHART, NAMESPACE)
    old = secrets(api, "scraped")
    api.kubectl("delete", "secret", "scraped-stepwell-metrics", NAMESPACE)

    api.helm("upgrade", "scraped", CHART, NAMESPACE)

    new = secrets(api, "scraped")
    token = base64.b64decode(new["scraped-stepwell-metrics"]["token"]).decode()
    assert lines(new) == [*lines(old)[:3], f"{token} read # Prometheus"] != lines(old)


def test_the_service_monitor_is_shown_the_models(installed, tmp_path):
    for name, data in installed["Secret", "ps-stepwell-server"]["data"].items():
        (tmp_path / name).write_bytes(base64.b64decode(data))
    ready = tmp_path / "ready"
    server = [os.environ["STEPWELL_SERVER"], "--tls-cert=tls.crt", "--tls-key=tls.key"]
    server += ["--tokens=tokens", f"--port-file={ready}"]

    with (
        contextlib.closing(Namespace()) as pod,
        subprocess.Popen([*pod.enter, *server], cwd=tmp_path) as process,
    ):
        try:
            wait_until(lambda: ready.exists() or process.poll() is not None, "the server")
            assert "stepwell_models_omitted" in scrape(pod, 7451, installed)
            assert "stepwell_models_omitted" not in get(pod, 7451, "/metrics")
        finally:
            process.terminate()


def test_the_example_trains_on_three_shards(installed, network, built_images, tmp_path):
    def make_pods(name, count, image, template, field):
        return [
            make_pod(network, name.format(i), image, template, {field: str(i)}, installed, tmp_path)
            for i in range(count)
        ]

    servers = installed["StatefulSet", "ps-stepwell"]["spec"]
    job = installed["Job", "ps-stepwell-example-1"]["spec"]
    host = f"ps-stepwell-{{}}.{servers['serviceName']}.training.svc.cluster.local"
    shards = make_pods(host, servers["replicas"], built_images[0], servers["template"], POD_INDEX)
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    workers = make_pods("worker-{}", job["completions"], built_images[1], job["template"], index)

    (spec,) = servers["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in spec["ports"]}
    for shard, args in shards:
        shard.start(*args).wait_until(shard.is_healthy, "a shard")
        for kind in "startup", "liveness", "readiness":
            probe = spec[f"{kind}Probe"]["httpGet"]
            assert get(shard.host, ports[probe["port"]], probe["path"]).startswith("200")

    assert_example_trained([worker.start(*args) for worker, args in workers])

    last, _ = shards[-1]
    status = json.loads(last.exec("stepwell", "status", "--json").stdout)
    assert [shard["problem"] for shard in status["shards"]] == ["", "", ""]
    assert all(status["models"][0]["shard_bytes"])
    lead, _ = shards[0]
    assert "stepwell_model_step" in scrape(lead.host, ports["admin"], installed)
    for shard, _ in shards:
        shard.process.terminate()
    assert [shard.wait() for shard, _ in shards] == [0, 0, 0]


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ("copies=2,minCopies=3", "minCopies is 3, but copies is only 2"),
        ("backup.to=/backups/ps", "set backup.claim"),
        ("backup.to=/var/lib/stepwell/backups", r"backup.to"),
        ("restore.backup=monday", "needs restore.from"),
    ],
)
def test_copies_and_backups_that_cannot_work_are_refused(api, values, error):
    with pytest.raises(AssertionError, match=rf"Error: (?s:.*){error}"):
        api.helm("template", "ps", CHART, f"--set={values}")


def test_the_servers_may_use_their_own_leases_and_nothing_else(api):
    def rules(account):
        review = {"kind": "SelfSubjectRulesReview", "spec": {"namespace": "training"}}
        review["apiVersion"] = "authorization.k8s.io/v1"
        ask = [f"--as=system:serviceaccount:training:{account}", "--validate=false", "-o=json"]
        answer = json.loads(api.kubectl("create", *ask, "--filename=-", input=json.dumps(review)))
        return answer["status"]["resourceRules"]

    api.helm("install", "rbac", CHART, NAMESPACE, "--set=shards=2,copies=2,example.enabled=true")

    anyones = rules("default")
    wait_until(lambda: rules("rbac-stepwell") != anyones, "the role")
    leases = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
    own = ["rbac-stepwell-0", "rbac-stepwell-1"]
    assert [rule for rule in rules("rbac-stepwell") if rule not in anyones] == [
        leases | {"verbs": ["get", "update"], "resourceNames": own},
        leases | {"verbs": ["create"]},
    ]
    workers = objects(api, "rbac")["Job", "rbac-stepwell-example-1"]["spec"]["template"]["spec"]
    assert not workers["automountServiceAccountToken"] and "serviceAccountName" not in workers


def test_copies_are_lowered_only_if_one_in_sync_stays_and_never_to_one(api):
    def upgrade(copies):
        api.helm("upgrade", "low", CHART, NAMESPACE, f"--set=copies={copies}")

    api.helm("install", "low", CHART, NAMESPACE, "--set=copies=3")
    servers = objects(api, "low")["StatefulSet", "low-stepwell"]
    create_pod(api, "low-stepwell-0", servers, "low-stepwell")
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    lease["metadata"] = {"name": "low-stepwell-0"}
    api.kubectl("create", NAMESPACE, "--filename=-", input=json.dumps(lease))

    report_ready(api, "low-stepwell-0", False)
    with pytest.raises(AssertionError, match="no copy of shard 0 that would be left is ready"):
        upgrade(2)
    report_ready(api, "low-stepwell-0", True)
    upgrade(2)
    with pytest.raises(AssertionError, match="copies cannot go back to 1"):
        upgrade(1)


def test_a_release_gains_a_standby_hands_over_and_is_restored(
    api, network, stand_in_image, tmp_path
):
    account = tmp_path / "account"
    network.attach(API_HOST, api.namespace)

    def make(release, copy=""):
        found, name = objects(api, release), f"{release}-stepwell"
        template = found["StatefulSet", name + copy]["spec"]["template"]
        host = f"{name}{copy}-0.{name}.training.svc.cluster.local"
        fields = {POD_INDEX: "0"}
        pod, args = make_pod(
            network, host, stand_in_image, template, fields, found, tmp_path, account
        )
        return pod, args, template["spec"]

    def start(pod, args, _spec):
        pod.start(*args).wait_until(pod.is_healthy, "a server")
        return pod

    def record():
        return json.loads(api.kubectl("get", NAMESPACE, "lease", "up-stepwell-0", "-o=json"))

    api.helm("install", "up", CHART, NAMESPACE)
    alone = start(*make("up"))
    alone.stepwell("import", "m", "/opt/m.safetensors")

    # The lease is so long that no stall of this machine has the standby dropped.
    values = "--set=copies=2,flags.lease=30s,backup.to=/backups/up,backup.claim=nfs"
    api.helm("upgrade", "up", CHART, NAMESPACE, values)
    run("install", "-D", "--mode=644", api.ca, account / "ca.crt")
    (account / "token").write_text(api.kubectl("create", NAMESPACE, "token", "up-stepwell"))
    (account / "token").chmod(0o644)
    standby, args, spec = make("up", "-b")
    (init,) = spec["initContainers"]
    standby.start(entrypoint=expand(init["command"] + init["args"], {"POD_INDEX": "0"}))
    standby.wait_until(lambda: "Waiting for" in standby.log(), "the init container")
    assert alone.stop() == 0
    assert standby.process.poll() is None
    first = start(*make("up"))
    assert standby.wait() == 0
    start(standby, args, spec)

    assert first.stop() == 0
    standby.wait_until(lambda: standby.exec("stepwell", "checkpoints", "m").returncode == 0, "m")
    assert standby.step() == 3
    assert record()["spec"]["holderIdentity"].startswith("up-stepwell-b-0.")
    standby.stepwell("backup")
    standby.process.kill()
    standby.wait()
    held = record()
    api.helm("upgrade", "up", CHART, NAMESPACE, values, "--set=image.tag=next")
    api.helm("rollback", "up", NAMESPACE)
    api.helm("uninstall", "up", NAMESPACE)
    assert record() == held

    restore = "--set=restore.from=/backups/up,backup.claim=nfs"
    with pytest.raises(AssertionError, match="Lease up-stepwell-0 is left from an earlier release"):
        api.helm("install", "up", CHART, NAMESPACE, restore, "--set=copies=2")
    api.helm("install", "new", CHART, NAMESPACE, restore)
    assert start(*make("new")).step() == 3


@pytest.mark.release
def test_copies_get_nodes_of_their_own_and_the_last_in_sync_is_never_evicted(tmp_path):
    with running_api(tmp_path) as api:

        def add_node(name):
            room = {"cpu": "64", "memory": "256Gi", "pods": "100"}
            node = {"apiVersion": "v1", "kind": "Node", "status": {"allocatable": room}}
            node["metadata"] = {"name": name, "labels": {"kubernetes.io/hostname": name}}
            api.kubectl("create", "--filename=-", input=json.dumps(node))
            api.kubectl("taint", "node", name, "node.kubernetes.io/not-ready-")

        def listed(kind):
            items = json.loads(api.kubectl("get", NAMESPACE, kind, "-o=json"))["items"]
            return {item["metadata"]["name"]: item for item in items}

        def nodes():
            placed = {name: pod["spec"].get("nodeName") for name, pod in listed("pods").items()}
            return {name: node for name, node in placed.items() if node}

        def refused():
            statuses = [pod["status"] for pod in listed("pods").values()]
            conditions = [each for status in statuses for each in status.get("conditions", [])]
            return sum("topology spread" in each.get("message", "") for each in conditions)

        def set_ready(ready, healthy):
            for pod, state in ready.items():
                report_ready(api, pod, state)
            wait_until(
                lambda: [b["status"]["currentHealthy"] for b in listed("pdb").values()] == healthy,
                "the budgets",
            )

        api.start_controllers("statefulset", "disruption", "persistentvolume-binder")
        add_node("one")
        for number in range(4):
            volume = {"apiVersion": "v1", "kind": "PersistentVolume"}
            volume["metadata"] = {"name": f"disk-{number}"}
            volume["spec"] = {"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"]}
            volume["spec"]["hostPath"] = {"path": "/unused"}
            api.kubectl("create", "--filename=-", input=json.dumps(volume))
        api.helm("install", "ps", CHART, NAMESPACE, "--set=shards=2,copies=2")
        wait_until(lambda: len(nodes()) == 2 and refused() == 2, "one copy of each shard")
        add_node("two")
        wait_until(lambda: len(nodes()) == 4, "the other copies")
        (a0, a1), (b0, b1) = ([f"ps-stepwell{copy}-{n}" for n in (0, 1)] for copy in ("", "-b"))
        placed = nodes()
        assert placed[a0] != placed[b0] and placed[a1] != placed[b1]

        for first_is_ready in False, True:
            set_ready({a0: first_is_ready, b0: False, a1: True, b1: True}, [first_is_ready, 2])
            with pytest.raises(AssertionError, match="disruption budget"):
                evict(api, a0)
        evict(api, b0)
        evict(api, a1)
        with pytest.raises(AssertionError, match="disruption budget"):
            evict(api, b1)
