"""The status page, in headless Chromium."""

import numpy as np
import pytest

import stepwell
from tests.telemetry import jobs
from tests.telemetry.tools import chromium, until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("chromium")) as running:
        yield running


def show(browser, address):
    browser.open(f"http://{address}/")
    until(lambda: browser.texts("#link") == ["Live"])


def await_verdict(browser, model, label):
    """Returns the reason that the page gives."""
    script = """return [...document.querySelectorAll(".title")].map(
        (title) => [...title.children].map((child) => child.textContent))"""

    def reason():
        titles = {title[0]: title[1:] for title in browser.run(script)}
        assert titles[model][0] == label
        return titles[model][1]

    return until(reason)


def test_it_says_why_each_job_is_slow_or_stuck(browser, busy_cluster):
    show(browser, busy_cluster[0])
    assert "Worker slow is last" in await_verdict(browser, "training", "Slow worker")
    assert jobs.MARKUP_WORKER in await_verdict(browser, jobs.MARKUP_MODEL, "Stuck")
    assert 'worker "1" to join' in await_verdict(browser, "forming", "Starting")
    assert browser.texts("td .badge").count("up") == 3


def test_names_stay_text_and_nothing_comes_from_elsewhere(browser, busy_cluster):
    show(browser, busy_cluster[0])
    assert {jobs.MARKUP_MODEL, jobs.MARKUP_WORKER, "<b>first</b>"} <= set(browser.texts(".name"))
    assert browser.texts("main img, main script, main b") == []
    assert browser.texts("title") == ["Stepwell"]
    loaded = browser.run("return performance.getEntriesByType('resource').map((e) => e.name)")
    assert loaded and all(url.startswith(f"http://{busy_cluster[0]}/") for url in loaded)
    assert browser.complaints() == []
    with pytest.raises(RuntimeError, match="TrustedHTML"):
        browser.run("document.body.innerHTML = '<p>'")


def test_a_fresh_page_has_the_history_and_then_follows_it(browser, busy_cluster):
    def points():
        return browser.run("return document.querySelector('polyline.loss').points.length")

    show(browser, busy_cluster[0])
    first = points()
    assert first >= 2
    assert len(browser.texts("svg[aria-label='Step time'] path")) == 5
    until(lambda: points() > first)


def test_it_suits_a_dark_theme_and_a_phone(browser, busy_cluster):
    show(browser, busy_cluster[0])
    backgrounds = set()
    for scheme in ("dark", "light"):
        browser.prefer(scheme)
        backgrounds.add(browser.run("return getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    browser.resize(380, 800)
    assert browser.run("return document.documentElement.scrollWidth") <= 380
    browser.resize(1280, 800)


def test_a_follower_shows_its_parts(browser, busy_cluster):
    show(browser, busy_cluster[1])
    assert {"training", jobs.MARKUP_MODEL} <= set(browser.texts("td .name"))
    assert browser.complaints() == []


def test_a_token_shows_only_the_models_under_its_prefix(browser, tmp_path):
    writer, reader = "writer-0123456789abcdef", "reader-0123456789abcdef"
    (tmp_path / "tokens").write_text(f"{writer} write\n{reader} read ours/\n")
    with stepwell.serve(tokens=tmp_path / "tokens") as server:
        client = stepwell.connect(server.address, token=writer)
        for name in ("ours/m", "theirs/m"):
            jobs.open_all(client, name, ["0"])
        show(browser, f"anyone:{reader}@{server.admin_address}")
        assert browser.texts("h2") == ["ours/m"]


def test_it_follows_a_cluster_through_trouble(browser, new_cluster):
    cluster = new_cluster(2).start()
    client = stepwell.connect(cluster.address)
    (model,) = jobs.open_all(client, "m", ["0"])
    model.step({"w": np.ones(4)}, scalars={"loss": float("nan")})
    show(browser, cluster.servers[0].admin_address)
    assert "nan" in browser.texts(".figures dd")
    assert browser.complaints() == []

    cluster.kill(1)
    assert "Waiting for shard 1" in await_verdict(browser, "m", "Stuck")
    cluster.kill(0)
    until(lambda: browser.texts("#link") == ["The server does not answer"])
