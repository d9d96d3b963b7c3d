"""The status page, in headless Chromium."""

import re
import resource

import numpy as np
import pytest

import stepwell
from tests.arbiters import etcd
from tests.python.waiting import in_background
from tests.security.secrets import Authority
from tests.sharding.job import cli
from tests.small_disk import serve_on_small_disk
from tests.standbys.copies import Copies
from tests.telemetry import jobs
from tests.telemetry.page import PHONE
from tests.telemetry.tools import until

pytestmark = pytest.mark.slow


def test_it_says_why_each_job_is_slow_or_stuck(page, browser, busy_cluster):
    page.show(busy_cluster[0])
    assert "Worker slow is last" in page.await_verdict("training", "Slow worker")
    assert jobs.MARKUP_WORKER in page.await_verdict(jobs.MARKUP_MODEL, "Stuck")
    assert 'worker "1" to join' in page.await_verdict("forming", "Starting")
    assert browser.texts("td .badge").count("up") == 3


def test_names_stay_text_and_nothing_comes_from_elsewhere(page, browser, busy_cluster):
    page.show(busy_cluster[0])
    names = {jobs.MARKUP_MODEL, jobs.MARKUP_WORKER, jobs.MARKUP_TABLE, "<b>first</b>"}
    assert names <= set(browser.texts(".name"))
    assert browser.texts("main img, main script, main b") == []
    assert browser.texts("title") == ["Stepwell"]
    loaded = browser.run("return performance.getEntriesByType('resource').map((e) => e.name)")
    assert loaded and all(url.startswith(f"http://{busy_cluster[0]}/") for url in loaded)
    assert browser.complaints() == []
    with pytest.raises(RuntimeError, match="TrustedHTML"):
        browser.run("document.body.innerHTML = '<p>'")


def test_a_table_shows_its_form_bound_hits_evictions_and_lookups(page, busy_cluster):
    def columns(model):
        return dict(zip(*(page.texts(model, f".tables {t}") for t in ("th", "td")), strict=True))

    page.show(busy_cluster[0])
    busy, idle = columns("training"), columns(jobs.MARKUP_MODEL)
    assert (busy["Width"], busy["Device"], busy["Max rows"]) == ("2 × f16", "disk", "500")  # noqa: RUF001
    assert int(busy["Evictions"].replace(",", "")) > 0 and re.fullmatch(r"\d+%", busy["Hit rate"])
    assert all(re.fullmatch(r"[≤>] [\d.]+ [µm]s", busy[f"Lookup {p}"]) for p in ("p50", "p99"))
    assert {idle[column] for column in ("Hit rate", "Max rows", "Lookup p99")} == {"–"}  # noqa: RUF001


def test_a_published_model_shows_its_version(page, new_server):
    server = new_server()
    stepwell.connect(server.address).publish("policy", {"w": np.ones(3, "f2")}, version=7)
    page.show(server.admin_address)
    assert page.await_verdict("policy", "Published") == "Readers get version 7."
    assert page.figure("policy", "Version") == "7"


def test_a_fresh_page_has_the_history_and_then_follows_it(page, browser, busy_cluster):
    def points():
        return browser.run("return document.querySelector('polyline.loss').points.length")

    page.show(busy_cluster[0])
    first = points()
    assert first >= 2
    assert len(browser.texts("svg[aria-label='Step time'] path")) == 5
    until(lambda: points() > first)


def test_it_suits_a_dark_theme_and_a_phone(page, browser, busy_cluster):
    page.show(busy_cluster[0])
    backgrounds = set()
    for scheme in ("dark", "light"):
        browser.prefer(scheme)
        backgrounds.add(browser.run("return getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    browser.resize(380, 800)
    assert browser.run("return document.documentElement.scrollWidth") <= 380
    page.check_looks()


def test_scroll_and_selection_survive_a_refresh_on_a_phone(page, browser, busy_cluster):
    def await_refreshes():
        for _ in range(2):
            before = page.figure("training", "Step")
            until(lambda before=before: page.figure("training", "Step") != before)

    page.show(busy_cluster[0])
    browser.resize(PHONE, 700)
    card = "document.querySelector('.model[data-key=training]')"
    top = f"return Math.round({card}.getBoundingClientRect().top)"
    page.await_verdict(jobs.MARKUP_MODEL, "Stuck")
    browser.run(
        f"{card}.scrollIntoView(); getSelection().selectAllChildren({card}.querySelector('h2'))"
    )
    assert browser.run("return scrollY") > 0
    before = browser.run(top)
    await_refreshes()
    assert browser.run(top) == pytest.approx(before, abs=1)
    assert browser.run("return getSelection().toString()") == "training"
    assert browser.texts("#link") == ["Live"]

    browser.run(f"getSelection().selectAllChildren({card}.querySelector('[data-key=loss] dd'))")
    loss = browser.run("return getSelection().toString()")
    await_refreshes()
    assert browser.run("return getSelection().toString()") == loss
    assert browser.texts("#link") == ["Live, but for the selected text"]


def test_a_selection_survives_when_the_cards_trade_places(page, browser):
    with stepwell.serve() as server:
        client = stepwell.connect(server.address)
        (first,), (second,) = (jobs.open_all(client, name, ["0"]) for name in "ab")
        for model in [first] * 3 + [second] * 3:  # So that a long wait is not their usual pace.
            model.step({"w": np.ones(4)})
        page.show(server.admin_address)
        page.await_verdict("a", "Stalled")
        until(lambda: browser.texts("h2") == ["b", "a"])
        browser.run("getSelection().selectAllChildren(document.querySelectorAll('h2')[1])")
        for model, order in (first, ["a", "b"]), (second, ["b", "a"]):
            model.step({"w": np.ones(4)})
            until(lambda order=order: browser.texts("h2") == order)
            assert browser.run("return getSelection().toString()") == "a"


def test_a_follower_shows_its_parts(page, browser, busy_cluster):
    page.show(busy_cluster[1])
    assert {"training", jobs.MARKUP_MODEL} <= set(browser.texts("td .name"))
    assert browser.complaints() == []
    page.check_looks()


def test_it_shows_the_copies_and_the_last_backup(page, browser, copied_server):
    primary, standby = copied_server
    page.show(primary)
    assert "primary in term" in browser.texts("#about")[0]
    assert browser.texts(".copies .badge") == ["primary", "in sync"]
    destination, last, _size = browser.texts(".backups dd")
    assert destination.endswith("/<b>backups, every 5 min") and last.endswith(" ago")
    assert browser.texts(".model h2") == ["copied"] and page.banners() == []
    page.check_looks()

    page.show(standby)
    assert "standby in term" in browser.texts("#about")[0]
    assert browser.texts(".copies .badge") == ["in sync", "primary"]
    assert browser.texts(".model, .empty, .backups, .banner") == []
    assert browser.complaints() == []


def test_it_warns_of_a_missing_standby_and_a_failed_backup(page, tmp_path):
    backups = tmp_path / "backups"
    flags = {"copies": 1, "backup_to": backups}
    with etcd(tmp_path) as arbiter, Copies(tmp_path, arbiter.url(), **flags) as one:
        client = one.start().connect()
        client.backup()
        page.show(one.primary().server.admin_address)
        page.await_banner("This server has no standby in sync")
        backups.rename(tmp_path / "moved")
        backups.write_text("Not a folder.")
        with pytest.raises(stepwell.InvalidArgument, match="check --backup-to"):
            client.backup()
        assert str(backups) in page.await_banner("The latest backup failed")


def test_a_token_shows_only_the_models_under_its_prefix(page, browser, tmp_path):
    writer, reader = "writer-0123456789abcdef", "reader-0123456789abcdef"
    (tmp_path / "tokens").write_text(f"{writer} write\n{reader} read ours/\n")
    with stepwell.serve(tokens=tmp_path / "tokens") as server:
        client = stepwell.connect(server.address, token=writer)
        for name in ("ours/m", "theirs/m"):
            jobs.open_all(client, name, ["0"])
        page.show(f"anyone:{reader}@{server.admin_address}")
        assert browser.texts("h2") == ["ours/m"]
        browser.run("location.hash = 'model=theirs/m'")
        until(lambda: page.banners() == ["There is no model named theirs/m."])
        assert browser.texts("h2") == ["ours/m"]


def test_it_works_over_https_with_a_token(page, browser, tmp_path):
    token = "writer-0123456789abcdef"
    (tmp_path / "tokens").write_text(f"{token} write\n")
    authority = Authority(tmp_path)
    cert, key = authority.issue()
    with stepwell.serve(tokens=tmp_path / "tokens", tls_cert=cert, tls_key=key) as server:
        client = stepwell.connect(server.address, token=token, ca=authority.ca)
        with jobs.training(client, "m", {"0": 0.05}):
            page.show(f"anyone:{token}@{server.admin_address}", scheme="https")
            page.await_verdict("m", "Training")
            step = page.figure("m", "Step")
            until(lambda: page.figure("m", "Step") != step)
        loaded = browser.run("return performance.getEntriesByType('resource').map((e) => e.name)")
        assert loaded and all(url.startswith("https://") for url in loaded)
        assert browser.complaints() == []


def test_a_banner_is_up_for_as_long_as_a_full_disk_refuses_pushes(page, tmp_path, monkeypatch):
    with serve_on_small_disk(tmp_path, monkeypatch) as (server, leave_free):
        ones = {"w": np.ones(1 << 20, np.float32)}
        model = stepwell.connect(server.address).open("m", ones, optimizer=stepwell.SGD())
        page.show(server.admin_address)
        assert page.banners() == []

        leave_free(60)
        page.await_banner("The disk is nearly full")
        leave_free(38)  # Enough for a snapshot, but not for a step as well.
        with pytest.raises(stepwell.ResourceExhausted):
            model.step(ones)
        assert "Pushes are refused" in page.await_banner("The disk is full")
        assert page.await_verdict("m", "Stuck") == "The disk is full."
        page.check_looks()

        leave_free(120)
        model.step(ones)
        until(lambda: page.banners() == [])


def test_a_banner_is_up_from_when_storage_fails_until_a_restart(page, new_server):
    server = new_server()
    (model,) = jobs.open_all(stepwell.connect(server.address), "m", ["0"])
    page.show(server.admin_address)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, 0))
    pushed = in_background(model.step, {"w": np.ones(4)})

    assert "until the server restarts" in page.await_banner("Storage has failed")
    assert page.await_verdict("m", "Stuck") == "Storage has failed."
    assert "storage error" in cli(server.address, "status")
    page.check_looks()

    server.kill()
    server.start()
    assert pushed.result().global_step == 1
    until(lambda: page.figure("m", "Step") == "1")
    assert page.banners() == []


def test_it_follows_a_cluster_through_trouble(page, browser, new_cluster):
    cluster = new_cluster(2).start()
    client = stepwell.connect(cluster.address)
    (model,) = jobs.open_all(client, "m", ["0"])
    model.step({"w": np.ones(4)}, scalars={"loss": float("nan")})
    page.show(cluster.servers[0].admin_address)
    assert "nan" in browser.texts(".figures dd")
    assert browser.complaints() == []

    cluster.kill(1)
    assert "Waiting for shard 1" in page.await_verdict("m", "Stuck")
    cluster.kill(0)
    until(lambda: browser.texts("#link") == ["The server does not answer"])
