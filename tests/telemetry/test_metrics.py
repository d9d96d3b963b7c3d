"""What real servers' scrapes say, and what Prometheus makes of them."""

import json
import math
import re
import subprocess

import numpy as np
import pytest

import stepwell
from tests.telemetry import jobs
from tests.telemetry.tools import ROOT, get, prometheus, tool, until

DASHBOARD = json.loads((ROOT / "deploy/grafana/stepwell.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
(SERVERS_DOWN,) = [panel for panel in PANELS if panel["title"] == "Servers down"]
ALERTS = (ROOT / "deploy/prometheus/alerts.yml").read_text()
DOCS = (ROOT / "docs/metrics.md").read_text()
(COPIES_DOCS,) = re.findall(r"### Standbys and backups\n[^#]*", DOCS)


def samples(address):
    lines = [line for line in get(address, "/metrics").splitlines() if not line.startswith("#")]
    pairs = [line.removeprefix("stepwell_").rsplit(" ", 1) for line in lines]
    return {series: float(value) for series, value in pairs}


def families(addresses):
    text = "".join(get(address, "/metrics") for address in addresses)
    return dict(re.findall(r"^# TYPE (\w+) (\w+)$", text, re.MULTILINE))


def promtool(*arguments, text=None):
    result = subprocess.run(
        [tool("promtool"), *arguments], input=text, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


def documented(text):
    return dict(re.findall(r"^\| `(stepwell_\w+)` \| (\w+) \|", text, re.MULTILINE))


def test_the_docs_list_exactly_the_metrics(busy_cluster):
    assert families(busy_cluster) == documented(DOCS.replace(COPIES_DOCS, ""))


@pytest.mark.slow
def test_the_docs_list_exactly_the_metrics_of_standbys_and_backups(copied_server):
    others = documented(DOCS.replace(COPIES_DOCS, ""))
    found = families(copied_server)
    assert {name: found[name] for name in found.keys() - others} == documented(COPIES_DOCS)


@pytest.mark.slow
def test_each_copy_reports_its_role_and_only_the_primary_its_models_and_backups(copied_server):
    primary, standby = map(samples, copied_server)
    assert primary['copy_role{shard="0",role="primary"}'] == 1
    assert standby['copy_role{shard="0",role="in_sync"}'] == 1
    assert primary['term{shard="0"}'] == standby['term{shard="0"}'] >= 1
    assert primary['copies_in_sync{shard="0"}'] == 2
    assert primary["ready"] == standby["ready"] == 1
    assert primary["backup_bytes"] > 0 == primary["backup_failed"]
    assert not [series for series in standby if "model=" in series or "backup" in series]


def test_every_alert_reads_real_metrics_and_is_tested_and_documented():
    assert set(re.findall(r"stepwell_\w+", ALERTS)) <= set(documented(DOCS))
    alerts = set(re.findall(r"alert: (\w+)", ALERTS))
    tests = (ROOT / "deploy/prometheus/alerts_test.yml").read_text()
    assert alerts == set(re.findall(r"alertname: (\w+)", tests))
    monitoring = (ROOT / "docs/monitoring.md").read_text()
    assert alerts == set(re.findall(r"^\| `(Stepwell\w+)`", monitoring, re.MULTILINE))


def test_the_lead_says_who_is_slow_and_who_is_awaited(busy_cluster):
    def slow_one_leads():  # A stall may have put the quick one ahead for a while.
        found = samples(busy_cluster[0])
        delay = found['worker_delay_seconds_total{model="training",worker="slow"}']
        assert delay > found.get('worker_delay_seconds_total{model="training",worker="quick"}', 0)
        return found, delay

    found, delay = until(slow_one_leads)
    stages = [v for k, v in found.items() if k.startswith("step_stage_duration_seconds_sum")]
    assert sum(stages) == pytest.approx(found['step_duration_seconds_sum{model="training"}'])
    assert delay <= found['step_stage_duration_seconds_sum{model="training",stage="wait"}']

    labels = f"model={json.dumps(jobs.MARKUP_MODEL)},worker={json.dumps(jobs.MARKUP_WORKER)}"
    assert found[f"worker_awaited_seconds{{{labels}}}"] > 0
    assert found['model_workers{model="forming",state="absent"}'] == 1
    assert found['model_waiting_seconds{model="forming"}'] > 0


def test_every_shard_accounts_for_its_part(busy_cluster):
    shards = [samples(address) for address in busy_cluster]
    held = sum(found['memory_purpose_bytes{purpose="parameters"}'] for found in shards)
    assert held == 4 * (200_000 + 4)
    for found in shards:
        assert 0 < found["disk_free_bytes"] <= found["disk_size_bytes"]
    assert all(found['part_votes_total{model="training"}'] >= 10 for found in shards[1:])


def test_the_files_of_saved_rows_are_counted():
    with stepwell.serve() as server:
        client = stepwell.connect(server.address)
        model = client.open("m", tables={"t": stepwell.Table(4, stepwell.SGD(), device="disk")})
        model.step({"t": stepwell.Rows(np.arange(100), np.ones((100, 4), "f4"))})
        client.checkpoint("m", "kept")
        assert samples(server.admin_address)["rocksdb_table_bytes"] > 0


def test_a_table_reports_its_rows_hits_evictions_and_lookups():
    with stepwell.serve() as server:
        client = stepwell.connect(server.address)
        bounded = stepwell.Table(4, stepwell.SGD(), device="disk", dtype="bf16", max_rows=150)
        model = client.open("m", tables={"t": bounded, "idle": stepwell.Table(4, stepwell.SGD())})
        for ids in np.arange(300).reshape(3, 100):
            model.step({"t": stepwell.Rows(ids, np.ones((100, 4), "f4"))})
            model.lookup("t", ids)
        table = client.status().models["m"].tables["t"]
        found = samples(server.admin_address)

    assert table.evictions >= 150 and table.cache_hits >= 300
    expected = {
        'table_info{model="m",table="t",dtype="bf16",device="disk"}': 1,
        'table_info{model="m",table="idle",dtype="f32",device="cpu"}': 1,
        'table_rows{model="m",table="t"}': table.rows,
        'table_max_rows{model="m",table="t"}': 150,
        'table_evictions_total{model="m",table="t"}': table.evictions,
        'table_cache_hits_total{model="m",table="t"}': table.cache_hits,
        'table_lookup_duration_seconds_bucket{model="m",table="t",le="+Inf"}': 3,
        'table_lookup_duration_seconds_count{model="m",table="idle"}': 0,
    }
    assert {series: found[series] for series in expected} == expected
    assert found['table_lookup_duration_seconds_sum{model="m",table="t"}'] > 0
    assert 'table_max_rows{model="m",table="idle"}' not in found


def test_the_lead_counts_the_lookups_and_evictions_of_every_shard(busy_cluster):
    labels = f'{{model="training",table={json.dumps(jobs.MARKUP_TABLE)}}}'

    def counted():
        found = samples(busy_cluster[0])
        steps = found['model_step{model="training"}']
        # A step makes 100 rows, and each of its two workers has asked three shards for theirs.
        assert found[f"table_evictions_total{labels}"] >= 100 * steps - 500
        return found[f"table_lookup_duration_seconds_count{labels}"] >= 2 * 3 * steps

    until(counted)


def test_a_model_reports_its_latest_step_and_its_checkpoints():
    with stepwell.serve() as server:
        client = stepwell.connect(server.address)
        with client.open("m", {"w": np.zeros(2)}, optimizer=stepwell.Adam()) as model:
            model.step({"w": [3, 4]}, lr=0.25, scalars={"loss": 1.5})
        expected = {
            'gradient_norm{model="m"}': 5,
            'learning_rate{model="m",group="default"}': 0.25,
            'reported_scalar{model="m",scalar="loss"}': 1.5,
            'memory_purpose_bytes{purpose="parameters"}': 8,
        }
        assert expected.items() <= samples(server.admin_address).items()

        client.checkpoint("m", "kept")
        until(lambda: samples(server.admin_address)['model_checkpoints{model="m"}'] == 1)
        client.delete_checkpoint("m", "kept")
        until(lambda: samples(server.admin_address)['model_checkpoints{model="m"}'] == 0)
        client.delete("m")
        assert 'model="m"' not in get(server.admin_address, "/metrics")


def test_a_learning_rate_that_no_parameter_has_is_left_out(server, client, name):
    groups = [{"params": ["w"], "lr": 0.5}]
    with client.open(name, {"w": np.zeros(1)}, optimizer=stepwell.Adam(), groups=groups) as model:
        model.step({"w": [1]})
        found = samples(server.admin_address)
    assert found[f'learning_rate{{model="{name}",group="0"}}'] == 0.5
    assert f'learning_rate{{model="{name}",group="default"}}' not in found


@pytest.mark.slow
def test_promtool_finds_nothing_wrong_with_a_scrape(busy_cluster):
    for address in busy_cluster:
        promtool("check", "metrics", text=get(address, "/metrics"))


@pytest.mark.slow
def test_the_alerts_pass_their_tests():
    promtool("check", "rules", "--lint-fatal", ROOT / "deploy/prometheus/alerts.yml")
    promtool("test", "rules", ROOT / "deploy/prometheus/alerts_test.yml")


# For each address, a character a minute: the server is ready (R), recovering (r), a target that
# does not answer (x), or no target ( ). Then whether it alerts, and the dashboard's count.
FATES = {
    "healthy": (["RRRRRRRRRRRR"], "000000000000", "000000000000"),
    "deleted or pending": (["RR          "], "000011111111", "001111111111"),
    "moved": (["RR          ", "   RRRRRRRRR"], "000000000000", "001000000000"),
    "moved, with an overlap": (["RRRxx       ", "  RRRRRRRRRR"], "000000000000", "000000000000"),
    "moved, slow to recover": (["RR          ", "   rrrrrrRRR"], "000000000000", "001111111000"),
    "moved, then lost": (["RR          ", "  RRR       "], "000000011111", "000001111111"),
    "replaced late": (["RR          ", "      xrrRRR"], "000011111000", "001111111000"),
    "replacement is dead": (["RR          ", "   xxxxxxxxx"], "000011111111", "001111111111"),
    "replacement loops": (["RR          ", "   xxrxxrxrx"], "000011111111", "001111111111"),
    "down in place": (["RRxxxxxxRRRR"], "000011110000", "001111110000"),
    "no pod: down": (["RRxxxxxxRRRR"], "000011110000", "001111110000"),
    "no pod: recovering": (["rrrrRRRRRRRR"], "000000000000", "111100000000"),
    "no pod: retired": (["RR          "], "000000000000", "000000000000"),
    "never a Stepwell server": (["xxxxxxxxxxxx"], "000000000000", "000000000000"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fate", FATES)
def test_the_alert_and_the_dashboard_follow_a_server(fate, tmp_path):
    addresses, firing, down = FATES[fate]
    pod = "" if fate.startswith("no pod") else ', namespace="a", pod="ps-0"'
    targets = {f'instance="{i}"{pod}': minutes for i, minutes in enumerate(addresses)}
    targets['instance="namesake", namespace="b", pod="ps-0"'] = "R" * len(down)
    metrics = {"up": {"R": "1", "r": "1", "x": "0"}, "stepwell_ready": {"R": "1", "r": "0"}}
    series = [
        {
            "series": f'{metric}{{job="stepwell", {labels}}}',
            "values": " ".join(values.get(state, "stale") for state in minutes),
        }
        for labels, minutes in targets.items()
        for metric, values in metrics.items()
    ]
    alerts = 'count(ALERTS{alertname="StepwellServerDown", alertstate="firing"}) or vector(0)'
    panel = re.sub(r"\$\w+", ".+", SERVERS_DOWN["targets"][0]["expr"])
    checks = [
        {"expr": query, "eval_time": f"{minute}m", "exp_samples": [{"value": int(count)}]}
        for query, counts in [(alerts, firing), (panel, down)]
        for minute, count in enumerate(counts)
    ]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    rules = [str(ROOT / "deploy/prometheus/alerts.yml")]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": rules, "tests": [test]}))

    promtool("test", "rules", tmp_path / "test.yml")


def test_a_models_line_goes_on_when_the_lead_changes_machine():
    merged = r"(histogram_quantile\([\d.]+, )?(sum|max)(\(| by | without \(instance, pod\))"
    for panel in PANELS:
        for target in panel["targets"]:
            if "{{instance}}" not in target["legendFormat"] and panel is not SERVERS_DOWN:
                assert re.match(merged, target["expr"]), panel["title"]


def test_all_means_even_a_server_that_left_before_the_time_shown():
    assert {variable["allValue"] for variable in DASHBOARD["templating"]["list"][1:]} == {".+"}


def test_every_panel_has_a_unit_and_obeys_the_variables():
    for panel in PANELS:
        assert panel["fieldConfig"]["defaults"]["unit"] and panel["description"]
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            query = target["expr"]
            assert query.count('{job=~"$job", instance=~"$instance"') == query.count("{") > 0
            # That panel remembers a server for as long as the alert does.
            window = "[1d]" if panel is SERVERS_DOWN else "[$__rate_interval]"
            assert query.count(window) == query.count("[")


@pytest.mark.slow
def test_every_query_of_the_dashboard_returns_data(busy_cluster, copied_server, tmp_path):
    values = {"$job": "stepwell", "$instance": ".+", "$model": ".+", "$__rate_interval": "1m"}
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries.append(f'{series} and on ({label}) {{__name__=~"stepwell_.+", {label}!=""}}')

    with prometheus(tmp_path, busy_cluster + copied_server) as ask:

        def unanswered():
            filled = [re.sub(r"\$\w+", lambda found: values[found[0]], each) for each in queries]
            return [q for q in filled if all(math.isnan(float(s["value"][1])) for s in ask(q))]

        def check():
            assert unanswered() == []
            return True

        until(check)
