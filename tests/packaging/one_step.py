"""Imports the given modules in order, takes one step of SGD, and prints the weights.

Usage: python one_step.py ADDRESS MODEL [MODULE...]
"""

import importlib
import sys


def main(address, name, *modules):
    for module in modules:
        importlib.import_module(module)

    import numpy as np

    import stepwell

    client = stepwell.connect(address)
    with client.open(name, {"w": np.array([1.0, 2.0])}, optimizer=stepwell.SGD(lr=0.5)) as model:
        model.step({"w": np.array([1.0, -1.0])})
        print(model.params["w"].tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
