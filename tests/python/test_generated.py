"""The checked-in protocol messages are those of the .proto files."""

import importlib
import subprocess
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

PROTO = Path(__file__).resolve().parents[2] / "proto"


def clear_json_names(messages):
    """protoc fills them in for a descriptor set, and not for Python."""
    for message in messages:
        for field in message.field:
            field.ClearField("json_name")
        clear_json_names(message.nested_type)


@pytest.mark.parametrize("source", sorted(PROTO.glob("stepwell/v1/*.proto")), ids=lambda p: p.stem)
def test_the_generated_module_is_current(source, tmp_path):
    output = tmp_path / "descriptors"
    subprocess.run(["protoc", "-I", PROTO, "-o", output, source], check=True)
    [expected] = descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes()).file
    clear_json_names(expected.message_type)

    module = importlib.import_module(f"stepwell.v1.{source.stem}_pb2")
    actual = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    assert actual == expected, "run scripts/generate-python"
