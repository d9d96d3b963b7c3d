"""A worker follows a model whose tensors another client renames or removes."""

import stepwell
from tests.files.raw_models import amend


def test_a_worker_sees_new_names_and_no_removed_tensors(new_actor, language, server, name):
    worker = new_actor(language, server.address)
    worker.create(name, {"a": [1], "b": [2, 3], "c": [4]}, worker="own", mode={"kind": "Async"})
    amend(
        server.address,
        name,
        {"index": 0, "remove": True},
        {"index": 1, "name": "renamed"},
        worker="other",
    )
    worker.step({"c": [1]})
    assert worker.values() == {"renamed": [2, 3], "c": [3]}

    other = stepwell.connect(server.address).open(name, worker="other", mode=stepwell.Async())
    other.add({"a": [5.0, 6.0]})
    worker.pull()
    worker.step({"a": [1, 1], "renamed": [1, 1]})
    assert worker.values() == {"renamed": [1, 2], "c": [3], "a": [4, 5]}
