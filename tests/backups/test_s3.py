"""Backups in a real S3 server, some through a relay that fails as a network or S3 may."""

import collections
import threading

import pytest

import stepwell
from tests.arbiters import etcd
from tests.backups.s3 import BUCKET, Relay, error
from tests.backups.servers import count, refusal, restored_steps, serving
from tests.python.waiting import PATIENCE, eventually, in_background
from tests.security.secrets import Authority
from tests.sharding import job
from tests.standbys.copies import Copies, Copy

pytestmark = pytest.mark.slow

#: Elements for a file of two parts.
LARGE = 2_200_000


def prefix_of(location):
    return location.removeprefix(f"s3://{BUCKET}/") + "/"


def test_a_large_file_goes_in_parts_though_every_request_fails_once(bucket, relay):
    tries = collections.Counter()

    def fail_once(request, forward):
        kind = (request.method, request.path, *request.query, request.query.get("partNumber"))
        tries[kind] += 1
        if request.method == "POST" and "uploadId" in request.query:
            if tries[kind] == 1:
                return error(200, "InternalError")
            answer = forward()
            return answer if tries[kind] > 2 else error(504, "LostOnTheWay")
        return forward() if tries[kind] > 1 else error(503, "SlowDown")

    relay.handle = fail_once
    with serving(backup_to=bucket) as client:
        count(client, 1, size=LARGE)
        client.backup()
    assert {kind[-1] for kind in tries} == {None, "1", "2"}
    assert restored_steps(bucket) == {"m": 1}


def test_a_refused_upload_leaves_nothing(bucket, relay, minio):
    uploads = []

    def refuse_the_second_part(request, forward):
        if request.query.get("partNumber") != "2":
            return forward()
        key = request.path.removeprefix(f"/{BUCKET}/")
        uploads.append((key, minio.open_uploads(key)))
        return error(403, "AccessDenied")

    relay.handle = refuse_the_second_part
    with serving(backup_to=bucket) as client:
        count(client, 1, "a")
        count(client, 1, "b", size=LARGE)
        with pytest.raises(stepwell.InvalidArgument, match=f"{bucket}.*AccessDenied"):
            client.backup()
        assert "AccessDenied" in client.status().backup.problem
    ((key, were_open),) = uploads
    assert (len(were_open), minio.open_uploads(key)) == (1, [])
    assert minio.keys(prefix_of(bucket)) == []


def test_listings_go_page_by_page_under_any_prefix(bucket, relay, minio):
    location = f"{bucket}/a b+ü&=%<?"
    later_pages = []

    def shorten_pages(request, forward):
        answer = forward()  # Which checks the server's signature.
        if "list-type" not in request.query or answer[0] != 200:
            return answer
        later_pages.append("continuation-token" in request.query)
        return minio.call("GET", "", request.query | {"max-keys": "2"})

    relay.handle = shorten_pages
    with serving(backup_to=location, keep_backups=3) as client:
        taken = []
        for step in (1, 2, 3, 4):
            count(client, step)
            taken.append(client.backup())
        assert client.backups() == taken[1:]
    assert any(later_pages)
    keys = minio.keys(prefix_of(location))
    assert {key.rpartition("/")[2].partition(".")[0] for key in keys} == {b.name for b in taken[1:]}
    assert restored_steps(location) == {"m": 4}


def test_a_stalled_upload_stops_neither_training_nor_the_server(bucket, relay, tmp_path):
    stalled, released = threading.Event(), threading.Event()

    def stall(request, forward):
        if request.method == "PUT":
            stalled.set()
            released.wait()
        return forward()

    relay.handle = stall
    data = tmp_path / "data"
    with serving(data, backup_to=bucket) as client:
        count(client, 1)
        backup = in_background(client.backup)
        assert stalled.wait(PATIENCE)
        for step in (2, 3):
            count(client, step)
            client.checkpoint("m", "only")  # This replaces the snapshot that is being uploaded.
            client.delete_checkpoint("m", "only")
        assert not backup.done()
        released.set()
        assert backup.result(PATIENCE).models == {"m": 1}

    stalled.clear()
    released.clear()
    with serving(data, backup_to=bucket, backup_every="50ms"):
        assert stalled.wait(PATIENCE)
    released.set()
    assert restored_steps(bucket) == {"m": 1}


def test_training_goes_on_without_the_bucket_and_backups_resume(bucket, relay):
    relay.handle = lambda request, forward: None
    with serving(backup_to=bucket, backup_every="50ms") as client:
        count(client, 2)
        eventually(lambda: client.status().backup.problem)
        status = client.status().backup
        assert (bucket in status.problem, relay.url in status.problem) == (True, True)
        assert status.last is None
        count(client, 3)
        relay.handle = lambda request, forward: forward()
        eventually(lambda: (last := client.status().backup.last) and last.models == {"m": 3})
        eventually(lambda: not client.status().backup.problem)


def test_a_damaged_object_a_wrong_bucket_and_a_wrong_key_are_named(bucket, minio, monkeypatch):
    with serving(backup_to=bucket) as client:
        count(client, 1)
        client.backup()
    key = minio.keys(f"{prefix_of(bucket)}objects/")[0]
    minio.call("PUT", key, body=minio.call("GET", key)[1][::-1])
    assert f"{key.removeprefix(prefix_of(bucket))} is damaged" in refusal(restore_from=bucket)
    assert "NoSuchBucket" in refusal(restore_from="s3://absent/x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    message = refusal(restore_from=bucket)
    assert "SignatureDoesNotMatch" in message
    assert "not-the-secret" not in message


def test_a_profile_with_a_session_token_and_its_own_ca(minio, monkeypatch, tmp_path):
    authority = Authority(tmp_path)
    relay = Relay(minio, authority.issue())
    location = f"s3://{BUCKET}/profile"
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    monkeypatch.setenv("AWS_PROFILE", "job")
    credentials = tmp_path / ".aws" / "credentials"
    credentials.parent.mkdir()
    credentials.write_text("[job]\naws_access_key_id = expired\naws_secret_access_key = expired\n")
    assert "certificate" in refusal(restore_from=location)

    (tmp_path / ".aws" / "config").write_text(f"[profile job]\nca_bundle = {authority.ca}\n")
    with serving(backup_to=location) as client:
        count(client, 1)
        with pytest.raises(stepwell.InvalidArgument, match="InvalidAccessKeyId"):
            client.backup()
        renewed = tmp_path / "renewed"
        renewed.write_text(f"[job]\n{minio.temporary_credentials()}")
        renewed.replace(credentials)
        assert client.backup().models == {"m": 1}
    relay.close()


def test_a_new_primary_continues_the_series_and_restored_copies_fail_over(bucket, tmp_path):
    flags = {"backup_to": bucket, "backup_every": "0s", "keep_backups": 1}
    with etcd(tmp_path) as arbiter:
        with Copies(tmp_path / "lost", arbiter.url("lost"), shards=2, **flags) as copies:
            client = copies.start().connect()
            model = job.join(client, "m")
            first = client.backup()
            copies.fail_over(0, Copy.kill).wipe()
            job.advance(model, 1)
            assert client.backup().series == first.series
            # Old backups stay if the arbiter is too slow to confirm the primary.
            eventually(lambda: [client.backup()] == client.backups())

        with Copies(tmp_path / "new", arbiter.url("new"), shards=2) as copies:
            for shard in copies.shards:
                copies.of(shard)[0].start(restore_from=bucket)
                copies.primary(shard)
            model = job.join(copies.start().connect(), "m")
            assert model.global_step == 1
            copies.fail_over(1, Copy.kill).wipe()
            job.advance(model, 2)
            assert job.digest(model) == job.expected(2)
