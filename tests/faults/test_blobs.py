"""The contents of attachments are on disk once, for as long as anything needs them."""

import contextlib

import pytest

import stepwell
from stepwell._attachments import Outgoing, content_frames
from stepwell._upload import Upload
from stepwell.v1 import service_pb2 as pb
from tests.python.pushing import attachment, contents, join, noise, push
from tests.python.waiting import PATIENCE, eventually
from tests.soak import usage
from tests.soak.usage import MIB

W = {"w": [0.0]}
DRAFTS = "models/*/records/_*/*"


def blob_files(data_dir, pattern="models/*/records/[!_]*/*.sst"):
    """The sizes of the large files, in whole MiB, by inode."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in data_dir.glob(pattern):
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                sizes[found.st_ino] = found.st_size // MIB
        return {inode: size for inode, size in sizes.items() if size}
    return blob_files(data_dir, pattern)  # A folder went while it was listed.


def await_blobs(server, *mebibytes):
    eventually(lambda: sorted(blob_files(server.process.data_dir).values()) == sorted(mebibytes))


def await_snapshot(client, model):
    """Returns once a snapshot that began after this call has freed what it can."""
    step = model.skip().global_step
    eventually(lambda: client.status(model.name).models[model.name].snapshot_step == step)


def upload(model, sequence, *attachments):
    model._send_upload(Upload(None, None, None, attachments=attachments), model._begin(), sequence)


@pytest.fixture
def start(mortal_server):
    def start(**flags):
        server = mortal_server(**{"snapshot_every": "10ms"} | flags)
        return server, stepwell.connect(server.address, timeout=PATIENCE)

    return start


def test_a_frozen_base_is_written_once_and_takes_no_memory(start):
    server, client = start(memory_limit="128MiB")
    base = noise(MIB) * 160
    model = join(client, "m", W, attachments=[attachment("base", base)])
    files = blob_files(server.process.data_dir)
    assert list(files.values()) == [160]
    for checkpoint in "ab":
        await_snapshot(client, model)
        client.checkpoint("m", checkpoint)
    client.restore("m", "a")
    assert usage.peak_memory(server.process) < 128 * MIB

    server.kill()
    server.start()
    assert contents(client.read("m"), "base")["base"] == base
    assert blob_files(server.process.data_dir) == files
    assert usage.peak_memory(server.process) < 128 * MIB


def test_contents_are_freed_with_the_last_thing_that_needs_them(start):
    server, client = start()
    model = join(client, "m", W, attachments=[attachment("a", noise(MIB))])
    for size in (2, 3, 4):
        push(model, {}, attachments=[attachment("a", noise(size * MIB))])
        if size == 2:
            client.checkpoint("m", "kept")
    await_blobs(server, 2, 4)
    assert contents(client.read("m", checkpoint="kept"), "a") == {"a": noise(2 * MIB)}
    client.delete_checkpoint("m", "kept")
    await_blobs(server, 4)
    client.delete("m")
    await_blobs(server)


def test_an_upload_awaits_its_push_through_snapshots_and_a_kill(start):
    server, client = start()
    model = join(client, "m", W)
    upload(model, 2, sent := attachment("a", noise(MIB)))
    await_snapshot(client, model)
    server.kill()
    server.start()
    push(model, {}, attachments=[Outgoing(sent.spec)])
    assert contents(model, "a") == {"a": noise(MIB)}


@pytest.mark.parametrize("ending", ["reopens", "closes", "goes on"])
def test_an_upload_whose_push_can_no_longer_come_is_freed(start, ending):
    server, client = start()
    model = join(client, "m", W)
    upload(model, 1, attachment("a", noise(MIB)))
    await_blobs(server, 1)
    {"reopens": lambda: join(client, "m"), "closes": model.close, "goes on": model.skip}[ending]()
    await_blobs(server)


@pytest.mark.parametrize("cut_by", ["client", "kill"])
def test_an_upload_that_is_cut_short_leaves_nothing(start, cut_by):
    server, client = start()
    model = join(client, "m", W)
    sent = attachment("a", noise(8 * MIB))
    request = pb.UploadRequest(session=model._seat.session, attachments=[sent.spec], sequence=1)
    call = client._connection.start("Upload", 0)
    call.send([request.SerializeToString(), *list(content_frames([sent]))[:-1]])
    eventually(lambda: blob_files(server.process.data_dir, DRAFTS))
    if cut_by == "kill":
        server.kill()
        server.start()
    call.cancel()

    eventually(lambda: not blob_files(server.process.data_dir, DRAFTS))
    with pytest.raises(stepwell.InvalidArgument, match="lacks the contents"):
        push(model, {}, attachments=[Outgoing(sent.spec)])
    assert blob_files(server.process.data_dir) == {}


def test_a_creation_that_a_kill_cuts_short_leaves_nothing(new_cluster):
    cluster = new_cluster(1).start(fail_at="saved:1")
    client = stepwell.connect(cluster.address, timeout=PATIENCE)
    upload = Upload(W, None, None, attachments=[attachment("a", noise(MIB))])
    request = pb.OpenRequest(
        model="m",
        worker="0",
        tensors=upload.specs,
        attachments=upload.attachments,
        hyperparameters={"optimizer": {"sgd": {}}},
    )
    call, wait = client._connection.start("Open", 0), client._connection.start_wait()
    call.send([request.SerializeToString(), *upload.frames()])
    call.end()
    with pytest.raises(stepwell.Unavailable):
        while True:
            call.read(wait)
    cluster.kill()
    assert blob_files(cluster.data_dirs[0]) != {}
    cluster.start()
    assert blob_files(cluster.data_dirs[0]) == {}


def test_a_rollback_finds_the_contents_of_its_snapshot(start):
    server, client = start(durability="snapshot", snapshot_every="1h")
    model = join(client, "m", W, attachments=[attachment("a", b"saved")])
    client.checkpoint("m", "any")
    push(model, {}, attachments=[attachment("a", b"lost")])
    client.delete_checkpoint("m", "any")  # Which frees what it can.
    server.kill()
    server.start()
    assert contents(join(client, "m"), "a") == {"a": b"saved"}
