"""Imported once by the process that all others are forked from, to spare each of them seconds.

It must never connect to anything, since gRPC does not survive a fork after that.
"""

import gc
import importlib

import torch

for _module in (
    "pytest",  # A child imports its parent's main module.
    "torch._dynamo",  # Every optimizer imports it on first use.
    "torch.nn.utils.prune",
    "stepwell.torch",
    "tests.differential.ddp",
    "tests.differential.layers",
    "tests.differential.reference",
    "tests.differential.stateful",
    "tests.differential.worker",
):
    importlib.import_module(_module)

torch.set_num_threads(1)
gc.freeze()  # A collection in a child would otherwise copy every page.
