"""The names in the table of steps. A plain name has default settings, and "+" marks a variant."""

OURS = {
    "python/local": "Stepwell, Python, same host",
    "cpp/local": "Stepwell, C++, same host",
    "python/tcp": "Stepwell, Python, TCP",
    "cpp/tcp": "Stepwell, C++, TCP",
}
VARIANTS = {
    "python/tcp+bf16": "Stepwell, Python, TCP, bf16 wire",
    "python/tcp+tls": "Stepwell, Python, TCP, TLS",
    "python/local+no-journal": "Stepwell, Python, same host, no journal",
    "python/tcp+no-journal": "Stepwell, Python, TCP, no journal",
}
PEERS = {
    "torch-rpc/local": "PyTorch RPC, same host",
    "ray/local": "Ray, same host",
    "torch-rpc/tcp": "PyTorch RPC, TCP",
    "tensorflow/tcp": "TensorFlow, TCP",
}
CONTEXT = {
    "fbgemm": "FBGEMM, in process",
    "gloo": "gloo all-reduce, two workers",
    "plain-tcp": "Plain TCP, the bytes alone",
    "plain-tls": "Plain TLS, the bytes alone",
    "direct-write": "Direct write over a recycled file, and fdatasync",
    "direct-write+fresh": "Direct write to a fresh file, and fdatasync",
}
SYSTEMS = OURS | VARIANTS | PEERS | CONTEXT
