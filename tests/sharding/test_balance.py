"""Shards hold equal shares, so that a cluster holds what one server cannot."""

import math

import numpy as np
import pytest

import stepwell
from tests.sharding import job


def resnet50():
    def convolution(inputs, outputs, kernel):
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, 4 * width, 1)
            if block == 0:
                shapes += convolution(inputs, 4 * width, 1)
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def gpt2(layers):
    width = 768
    norm = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = norm * 2 + linears + [(outputs,) for _, outputs in linears]
    return [(50257, width), (1024, width), *block * layers, *norm]


MODELS = {
    "resnet-50": resnet50(),
    # With fewer layers its embedding is most of the model, which is the harder case.
    "gpt-2": gpt2(layers=2),
    "many small": [(1 + number * 37 % 500,) for number in range(1000)],
}


def assert_level(client, name, elements):
    held = client.status(name).models[name].shard_bytes
    assert (len(held), sum(held)) == (3, 4 * elements)
    assert max(held) <= 1.1 * min(held)


@pytest.mark.parametrize("shapes", MODELS.values(), ids=MODELS)
def test_shards_are_within_a_tenth_of_each_other(three_shards, name, shapes):
    client = job.connect(three_shards, timeout=120)
    params = {f"p{number}": np.zeros(shape, np.float32) for number, shape in enumerate(shapes)}
    client.open(name, params, optimizer=stepwell.SGD())
    assert_level(client, name, sum(map(math.prod, shapes)))
    client.delete(name)


def test_tensors_added_one_by_one_keep_the_shards_level(three_shards, name):
    client = job.connect(three_shards)
    model = client.open(name, {"first": np.zeros(1000)}, optimizer=stepwell.SGD())
    for number in range(11):
        model.add({f"p{number}": np.zeros(1000)})
    assert_level(client, name, 12_000)


def test_a_model_too_large_for_one_server_trains_on_three(new_cluster, name):
    one, three = (job.connect(new_cluster(n, memory_limit="64MiB").start()) for n in (1, 3))
    # Plain SGD takes 8 bytes for an element and its gradient, so this is twice the limit.
    ones = {"w": np.ones(one.status().memory_limit_bytes // 4, np.float32)}
    with pytest.raises(stepwell.ResourceExhausted, match="--memory-limit"):
        one.open(name, ones, optimizer=stepwell.SGD(lr=1))

    model = three.open(name, ones, optimizer=stepwell.SGD(lr=1))
    model.step(ones)
    model.step(ones)
    assert (model.params["w"] == -1).all()


def test_a_model_too_large_for_one_follower_is_created_nowhere(new_cluster, name):
    cluster = new_cluster(3).start(1, memory_limit="64MiB").start()
    client = job.connect(cluster)
    job.await_health(cluster)
    before = client.status().shards
    zeros = {"w": np.zeros(before[1].memory_limit_bytes // 2, np.float32)}
    with pytest.raises(stepwell.ResourceExhausted, match=r"shard 1.*--memory-limit"):
        client.open(name, zeros, optimizer=stepwell.SGD())

    assert client.status().models == {}
    assert not job.join(client, name).resumed
