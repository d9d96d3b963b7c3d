"""What the tests hold: one client, in any language."""

from types import SimpleNamespace

import stepwell
from tests.conformance.drivers import decode_tensors, encode_tensors
from tests.python.waiting import in_background

#: Subtracts the mean gradient, so that tests can state exact values.
PLAIN = {"kind": "SGD", "lr": 1.0}


class Actor:
    """Each of the driver's calls is a method, which raises errors as the Python client would."""

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, call):
        return lambda **arguments: self._ask(call, **arguments)

    def create(self, model, params=None, *, optimizer=PLAIN, **options):
        """Opens a model whose default is one parameter, "w", of [0]."""
        self.open(model=model, params=params or {"w": [0]}, optimizer=optimizer, **options)
        return self

    def step(self, grads, **options):
        return self._ask("step", grads=grads, **options)

    def view(self):
        state = self._ask("view")
        return SimpleNamespace(
            **state | {k: decode_tensors(state[k]) for k in ("params", "buffers")}
        )

    def values(self):
        """The parameters and buffers, as lists."""
        view = self.view()
        return {name: array.tolist() for name, array in (view.params | view.buffers).items()}

    def _ask(self, call, **arguments):
        for key in arguments.keys() & {"params", "buffers", "grads"}:
            arguments[key] = encode_tensors(arguments[key])
        answer = self._driver.obey({"call": call, **arguments})
        if "error" in answer:
            raise getattr(stepwell, answer["error"])(answer["message"])
        return answer["result"]


def create_together(actors, model, params=None, **options):
    """Seats the actors as workers "0", "1" and so on of one job."""
    opening = [
        in_background(actor.create, model, params, worker=str(rank), workers=len(actors), **options)
        for rank, actor in enumerate(actors)
    ]
    return [opened.result() for opened in opening]


def create_in_turn(connect, model, workers, **options):
    """Seats a new actor under each name, in a mode whose workers need not come together."""
    return [connect().create(model, worker=worker, **options) for worker in workers]
