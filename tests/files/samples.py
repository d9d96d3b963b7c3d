"""Small files, built from the formats' descriptions and not by Stepwell."""

import json
import struct

import numpy as np
import safetensors.numpy

ENDINGS = ["safetensors", "bpk", "mpk", "mpk.gz", "json", "json.gz"]
WEIGHT_ID, BIAS_ID = "0400000000000", "tv6qn2b78khg2"
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3) / 7
BIAS = np.array([0.5, -1.5, 3], np.float32)


def safetensors_bytes(header, values=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + values


def read_safetensors(path):
    """The type, shape and bytes of each tensor."""
    whole = path.read_bytes()
    (length,) = struct.unpack_from("<Q", whole)
    header, values = json.loads(whole[8 : 8 + length]), whole[8 + length :]
    return {
        name: (each["dtype"], each["shape"], values[slice(*each["data_offsets"])])
        for name, each in header.items()
        if name != "__metadata__"
    }


def edit(path, **changes):
    """As a user would, keeping the metadata. A change of None removes the tensor."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path) | changes
    kept = {name: values for name, values in tensors.items() if values is not None}
    safetensors.numpy.save_file(kept, path, metadata)


def entry(shape, start, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def burn_tensor(values):
    return {"bytes": list(values.tobytes()), "shape": list(values.shape), "dtype": "F32"}


def burn_record(item):
    metadata = {"float": "f32", "int": "i32", "format": "", "version": "0.16.1", "settings": ""}
    return {"metadata": metadata, "item": item, "_b": None}


def burn_module():
    layer = {
        "weight": {"id": WEIGHT_ID, "param": burn_tensor(WEIGHT)},
        "bias": {"id": BIAS_ID, "param": burn_tensor(BIAS)},
    }
    return burn_record({"layers": [layer], "activation": None, "stride": [None, None]})
