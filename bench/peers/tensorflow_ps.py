"""TensorFlow's gRPC parameter server, in graph mode. Its fused kernel is Adam, without decay.

Usage: python -m bench.peers.tensorflow_ps WORKLOAD...
"""

import os
import signal
import sys

import tensorflow.compat.v1 as tf

from bench.workloads import GRADIENT, INITIAL, WORKLOADS, Floats, Result, Workload, reset_peak

_CLUSTER = {"ps": ["127.0.0.1:29520"], "worker": ["127.0.0.1:29521"]}


def variables(job: str, pattern: Floats, workload: Workload) -> list[tf.Variable]:
    with tf.device(f"/job:{job}"):
        longest = tf.tile(pattern, [max(workload.sizes) // len(pattern) + 1])
        return [tf.Variable(tf.slice(longest, [0], [size])) for size in workload.sizes]


def measure(target: str, pid: int, workload: Workload) -> Result:
    reset_peak(pid)
    with tf.Graph().as_default():
        params = variables("ps", INITIAL, workload)
        gradients = variables("worker", GRADIENT, workload)
        own = variables("worker", INITIAL, workload)
        with tf.device("/job:ps"):
            pairs = [(g.value(), p) for g, p in zip(gradients, params, strict=True)]
            update = tf.train.AdamOptimizer().apply_gradients(pairs)
        with tf.control_dependencies([update]):
            copies = zip(own, params, strict=True)
            step = tf.group([mine.assign(p.read_value(), read_value=False) for mine, p in copies])
        with tf.Session(target) as session:
            session.run(tf.global_variables_initializer())
            seconds = workload.time(lambda: session.run(step))
            workload.check(session.run(own), decay=0)
    result = Result.of("tensorflow/tcp", workload, seconds, pid)
    tf.Session.reset(target)
    return result


def main() -> None:
    tf.disable_eager_execution()
    server = os.fork()
    if not server:
        tf.train.Server(_CLUSTER, "ps", 0).join()
    try:
        worker = tf.train.Server(_CLUSTER, "worker", 0)
        for name in sys.argv[1:]:
            measure(worker.target, server, WORKLOADS[name]).print()
    finally:
        os.kill(server, signal.SIGKILL)


if __name__ == "__main__":
    main()
