"""Prints the type of each event in a memory log, having parsed it with TensorFlow's classes.

It is a program of its own, so that the other tests do not run beside TensorFlow.
"""

import re
import sys

import event_pb2
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.framework import log_memory_pb2


def from_lines(path):
    with open(path) as lines:
        for line in lines:
            kind, body = re.search(r"__LOG_MEMORY__ (\w+) \{ (.*) \}$", line).groups()
            event = text_format.Parse(body, getattr(log_memory_pb2, kind)())
            assert text_format.MessageToString(event, as_one_line=True) == body
            yield event


def from_records(path):
    for record in tf.data.TFRecordDataset(path).as_numpy_iterator():
        envelope = event_pb2.Event.FromString(record)
        envelope.DiscardUnknownFields()
        assert envelope.SerializeToString() == record
        yield getattr(envelope, envelope.WhichOneof("kind"))


if __name__ == "__main__":
    path = sys.argv[1]
    for event in from_lines(path) if path.endswith(".log") else from_records(path):
        assert type(event) is getattr(log_memory_pb2, event.DESCRIPTOR.name)
        print(event.DESCRIPTOR.name)
