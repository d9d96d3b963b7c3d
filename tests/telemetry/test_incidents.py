"""The status page and `stepwell status` tell the truth through what befalls a job."""

import contextlib
import re
import time

import numpy as np
import pytest

import stepwell
from tests.cluster import private_address
from tests.python.waiting import despite_stalls, in_background
from tests.sharding.job import await_health, cli
from tests.telemetry import jobs
from tests.telemetry.tools import get, until

pytestmark = pytest.mark.slow

ONES = {"w": np.ones(4)}


def says(text, *cells):
    """Whether a line of the command's output has these cells, one after another."""
    return re.search(f"(^|  ){' +'.join(map(re.escape, cells))}(  |$)", text, re.MULTILINE)


def test_a_model_of_tables_shows_their_rows_and_size_over_all_shards(page, new_cluster):
    admin = private_address()
    cluster = new_cluster(3).start(0, admin=admin).start()
    client = stepwell.connect(cluster.address)
    tables = {
        "users": stepwell.Table(64, stepwell.Adagrad()),
        "<i>ads</i>": stepwell.Table(2, stepwell.SGD(), device="disk"),
    }
    model = client.open("m", tables=tables)
    model.step({"users": stepwell.Rows(np.arange(60_000), np.ones((60_000, 64), np.float32))})
    mebibytes = client.status().models["m"].tables["users"].bytes / 2**20
    assert mebibytes > 60_000 * 64 * 4 * 2 / 2**20
    size = f"{mebibytes:.1f} MiB"

    page.show(admin)
    assert page.texts("m", ".title .muted") == ["adagrad · 60,000 rows in 2 tables"]
    cells = page.texts("m", ".tables [data-key=users] td")
    assert cells[:4] == ["users", "60,000", "64 × f32", size]  # noqa: RUF001
    assert "<i>ads</i>" in page.texts("m", ".tables .name")
    page.check_looks()
    text = cli(cluster.address, "status", "m")
    assert says(text, "users", "64", "cpu", "60,000", size)
    assert says(text, "parameters", "only tables")
    held = [float(re.search(rf"{address} +(\S+) MiB", text)[1]) for address in cluster.addresses]
    assert held == pytest.approx([mebibytes / 3] * 3, rel=0.05)

    cluster.kill(0, 1)
    cluster.start(0, admin=admin)
    until(lambda: "at least" in page.texts("m", ".tables [data-key=users] td")[1])
    assert ">= " in cli(cluster.address, "status", "m")
    cluster.start()
    until(lambda: page.texts("m", ".tables [data-key=users] td")[1] == "60,000")


def test_a_restore_brings_back_its_steps_loss(page, new_server):
    server = new_server()
    client = stepwell.connect(server.address)
    (model,) = jobs.open_all(client, "m", ["0"])
    model.step(ONES, scalars={"loss": 0.111})
    client.checkpoint("m", "good")
    model.step({"w": np.full(4, 100.0)}, scalars={"loss": 900, "later": 1})
    page.show(server.admin_address)
    assert page.figure("m", "loss") == "900"

    client.restore("m", "good")

    until(lambda: page.figure("m", "Step") == "1")
    figures = [page.figure("m", label) for label in ("loss", "later", "Gradient norm")]
    assert figures == ["0.111", None, "2"]
    assert max(map(float, page.texts("m", "[aria-label=Loss] text"))) <= 1
    page.check_looks()
    assert says(cli(server.address, "status", "m"), "loss", "0.111")
    metrics = get(server.admin_address, "/metrics")
    assert 'stepwell_reported_scalar{model="m",scalar="loss"} 0.111' in metrics


def test_a_restore_that_leaves_a_model_out_of_memory_shows_its_step_too(page):
    def open_table(name):
        return client.open(name, tables={"t": stepwell.Table(64, stepwell.SGD())})

    def grow(model, loss):
        for ids in np.split(np.arange(70_000), 10):
            rows = stepwell.Rows(ids, np.ones((len(ids), 64), np.float32))
            model.step({"t": rows}, scalars={"loss": loss})

    with stepwell.serve(memory_limit="64MiB") as server:
        client = stepwell.connect(server.address)
        model = open_table("m")
        client.checkpoint("m", "empty")
        grow(model, 0.5)
        client.checkpoint("m", "large")
        client.restore("m", "empty")
        grow(open_table("other"), 1)

        client.restore("m", "large")

        text = cli(server.address, "status", "m")
        assert "(unloaded)" in text and says(text, "step", "10") and says(text, "loss", "0.5")
        page.show(server.admin_address)
        assert (page.figure("m", "Step"), page.figure("m", "loss")) == ("10", "0.5")


def test_a_diverged_model_says_what_to_do(page, new_server):
    server = new_server()
    (model,) = jobs.open_all(stepwell.connect(server.address), "m", ["0"])
    with contextlib.suppress(stepwell.Error):
        model.step({"w": np.full(4, 1e15)}, lr=1e30)
    page.show(server.admin_address)
    why = page.await_verdict("m", "Diverged")
    assert page.figure("m", "Steps a second") == "0"
    assert "refused with Diverged until" in why and "A finite checkpoint is kept" in why
    page.check_looks()
    assert "pushes are refused until a checkpoint is restored" in cli(server.address, "status")


def test_a_restart_keeps_the_last_loss_and_the_page_admits_its_age_meanwhile(page, new_server):
    server = new_server()
    client = stepwell.connect(server.address)
    (model,) = jobs.open_all(client, "m", ["0"])
    model.step(ONES, scalars={"loss": 0.25})
    page.show(server.admin_address)

    server.kill()
    assert page.await_verdict("m", "Unknown").startswith("This is how it stood")
    age = page.await_banner("What follows is")
    until(lambda: page.await_banner("What follows is") != age)
    assert (page.figure("m", "Step"), page.figure("m", "Steps a second")) == ("1", "–")  # noqa: RUF001
    page.check_looks()

    server.start()

    def resuming():
        jobs.open_all(client, "m", ["0"])  # Or a slow machine might find it stalled already.
        return page.texts("m", ".why") == ["Waiting to go on from step 1."]

    until(resuming)
    assert page.figure("m", "loss") == "0.25"
    assert page.texts("m", "[aria-label=Loss] circle") == [""]
    assert page.banners() == []
    page.check_looks()
    assert says(cli(server.address, "status", "m"), "loss", "0.25")


def test_an_outage_is_not_slowness_and_does_not_hide_the_next(page, new_server):
    despite_stalls(lambda: check_outage(page, new_server()))


def check_outage(page, server):
    client = stepwell.connect(server.address)
    steady, flaky = jobs.open_all(client, "m", ["steady", "flaky"])

    def take_steps(count):
        for _ in range(count):
            time.sleep(0.05)  # Both compute, so that the race to push is a small part of a step.
            pushed = in_background(steady.step, ONES)
            flaky.step(ONES)
            pushed.result()

    take_steps(10)
    page.show(server.admin_address)
    pushed = in_background(steady.step, ONES)
    until(lambda: client.status().models["m"].idle > 12)
    flaky = client.open("m", worker="flaky", mode=stepwell.Sync(2))
    flaky.step(ONES)
    pushed.result()
    take_steps(2)

    in_background(steady.step, ONES)
    until(lambda: page.figure("m", "Step") == "13")
    shares = page.texts("m", ".workers .meter")
    assert max(int(share.rstrip("%")) for share in shares) < 75  # With the outage, 95.
    assert '"flaky" to push' in page.await_verdict("m", "Stuck")
    # The page waits for five of these. With the outage in the mean, each would be over 2 s.
    assert page.texts("m", "h3 .muted")[0].endswith(" ms")
    assert 'waiting for worker "flaky" to push' in cli(server.address, "status")
    flaky.close()


@pytest.mark.parametrize(
    ("mode", "option"),
    [(stepwell.Elastic(1, grace=0), "grace"), (stepwell.Async(max_staleness=0), "max_staleness")],
    ids=["elastic", "async"],
)
def test_a_worker_whose_every_push_is_turned_away_is_named(page, new_server, mode, option):
    server = new_server()
    client = stepwell.connect(server.address)
    options = {"optimizer": stepwell.SGD(), "mode": mode}
    fast, slow = (client.open("m", ONES, worker=w, **options) for w in ("fast", jobs.MARKUP_WORKER))
    page.show(server.admin_address)

    def await_verdict(label, *workers):
        """Steps the workers in turn until then. Returns the reason, and their states."""

        def shown():
            for worker in workers:
                worker.step(ONES)
            verdict, *rest = page.texts("m", ".badge, .why")
            return verdict == label and rest

        return until(shown)

    why, *states = await_verdict("Late worker", fast, slow)
    assert "late" in states
    assert f"worker {jobs.MARKUP_WORKER} came too late" in why and f"Raise {option}" in why
    page.check_looks()
    assert "is too late to count" in cli(server.address, "status")
    assert "late" not in await_verdict("Training", slow)


def test_live_jobs_come_first_and_every_model_can_be_reached(page, browser, new_server):
    server = new_server()
    client = stepwell.connect(server.address)
    live = ["x", "y", "z"]
    interrupted = [jobs.MARKUP_MODEL + "/../é#&%", *(f"run-{number:02}" for number in range(25))]
    with contextlib.ExitStack() as stack:
        for name in live:
            stack.enter_context(jobs.training(client, name, {"0": 0.1}))
        for name in interrupted:
            jobs.open_all(client, name, ["0"])
        page.show(server.admin_address)

        until(lambda: browser.texts("h2")[:4] == [*live, "run-24"])
        assert len(browser.texts("h2")) == 24
        until(lambda: browser.texts("summary") == ["All 29 models 3 training, 26 stalled"])

        def listed():
            return re.findall(r"^(\S.*?)  +\d+ +sync", cli(server.address, "status"), re.MULTILINE)

        until(lambda: listed()[:3] == live)
        assert sorted(listed()) == sorted(live + interrupted)

        browser.click("summary")
        assert sorted(browser.texts(".list a")) == sorted(live + interrupted)
        page.check_looks()
        assert browser.run("return document.querySelector('.list').open")
        browser.click(".list tr:last-child a")
        until(lambda: browser.texts("h2")[:4] == [interrupted[0], *live])
        assert browser.complaints() == []


def test_advice_about_a_shards_volume_goes_once_it_is_back(page, browser, new_cluster, tmp_path):
    cluster = new_cluster(2).start()
    client = stepwell.connect(cluster.address)
    (model,) = jobs.open_all(client, "m", ["0"])
    model.step(ONES)
    page.show(cluster.servers[0].admin_address)

    cluster.stop(1)
    cluster.data_dirs[1].rename(tmp_path / "aside")
    cluster.start()
    with pytest.raises(stepwell.StateLost):
        model.step(ONES)
    until(lambda: "put back the right one" in page.texts("m", ".why")[0])
    assert "put back the right one" in cli(cluster.address, "status")
    page.check_looks()

    cluster.stop(1)
    cluster.wipe(1)
    (tmp_path / "aside").rename(cluster.data_dirs[1])
    cluster.start()
    await_health(cluster)
    assert re.fullmatch(
        r"No push has been accepted for [^.]*(\.\d s)?\.", page.await_verdict("m", "Stalled")
    )
    assert "put back" not in browser.texts("main")[0]
    assert "put back" not in cli(cluster.address, "status")


def test_the_memory_bar_has_a_colour_for_every_purpose(page, browser):
    with stepwell.serve(memory_limit="256MiB") as server:
        client = stepwell.connect(server.address)
        model = client.open("m", tables={"t": stepwell.Table(8, stepwell.SGD(), device="disk")})
        model.step({"t": stepwell.Rows(np.arange(1000), np.ones((1000, 8), np.float32))})
        status = client.status()
        page.show(server.admin_address)

        script = """const track = document.querySelector(".memory .track");
            return [...track.children].map((part) => [
              getComputedStyle(part).backgroundColor, part.offsetWidth / track.offsetWidth])"""
        colours, shares = zip(*browser.run(script), strict=True)
        assert len({*colours} - {"rgba(0, 0, 0, 0)"}) == len(browser.texts(".memory .legend i"))
        reserved = status.memory_reserved_bytes / status.memory_limit_bytes
        assert sum(shares) == pytest.approx(reserved, abs=0.02) and reserved > 0.2
        assert " used of " in browser.texts(".memory .meter")[0]
        assert re.fullmatch(".* used, .* free", browser.texts(".disk")[0])
        page.check_looks()
        assert re.search(
            r"^memory .* used of .*\ndisk .* free$", cli(server.address, "status"), re.M
        )
