"""One worker's seat in a job, for pytrees."""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Generic, TypeVar

import jax
import numpy as np

import stepwell
from stepwell._arrays import Array
from stepwell._modes import Mode
from stepwell._optimizers import Group
from stepwell.jax._tree import Tree, check_not_tracing

Params = TypeVar("Params")

_BUFFERS = (jax.tree_util.DictKey("buffers"),)  # The names of buffers start with this path.


def open(
    client: stepwell.Client,
    name: str,
    params: Params,
    *,
    optimizer: stepwell.Optimizer | None = None,
    buffers: Any = None,
    **options: Any,
) -> "Model[Params]":
    """As `Client.open`, for pytrees. If the model exists, the trees' values are ignored.

    Args:
        client: From `stepwell.connect`.
        name: The model's name on the server.
        params: Any pytree of arrays. Leaves of integers or flags are kept, and never optimized.
        optimizer: The optimizer that the server runs, such as `stepwell.AdamW()`.
        buffers: A pytree that is merged and never optimized, such as running statistics.
        **options: The other options of `Client.open`, such as `clip`, `schedule`, `groups` and
            `mode`, but no tables. They refer to leaves by the names that `named` gives.
    """
    check_not_tracing()
    if not isinstance(client, stepwell.Client):
        raise stepwell.InvalidArgument("the first argument must be a client: stepwell.connect()")
    if hasattr(optimizer, "init") and hasattr(optimizer, "update"):
        raise stepwell.InvalidArgument(
            "the server cannot run optax's transformations; give optimizer=stepwell.AdamW() or "
            "another stepwell.Optimizer, with clip= and schedule= for the rest of a chain"
        )
    if options.get("tables") or options.get("rows"):
        raise stepwell.InvalidArgument("a pytree has no tables; open them with client.open")
    param_tree = Tree("params", params)
    buffer_tree = Tree("buffers", buffers, _BUFFERS, taken=param_tree.names)
    arrays = param_tree.to_arrays("params", params)
    kept = {key: arrays.pop(key) for key in list(arrays) if key in param_tree.integers}
    kept |= buffer_tree.to_arrays("buffers", buffers)
    model = client.open(name, arrays, optimizer=optimizer, buffers=kept, **options)
    # The server lets a worker list only some of the tensors. Here the rest would go untrained.
    if missing := {*model.params, *model.buffers} - arrays.keys() - kept.keys():
        model._let_go()
        raise stepwell.InvalidArgument(
            f'model "{name}" has a leaf "{min(missing)}" that these trees lack; give them the '
            "structure that it was made with, or use a new model name"
        )
    return Model(model, param_tree, buffer_tree)


class Model(Generic[Params]):
    """A worker's handle, from `open`. It fails and recovers as a `stepwell.Model` does.

    Every tree that it returns has new arrays, each of the type and on the devices of the leaf that
    `open` was given. No step changes them, and they may be donated. No call works under `jit`.
    """

    def __init__(self, model: stepwell.Model, params: Tree, buffers: Tree) -> None:
        #: The handle underneath, which has float32 values and the optimizer's state, by name.
        self.flat = model
        #: The answer to the latest `step` or `skip`.
        self.last_reply: stepwell.Reply | None = None
        self._params = params
        self._buffers = buffers

    @property
    def params(self) -> Params:
        """The parameters at `global_step`. Each read copies them."""
        params: Params = self._read(self._params)
        return params

    @property
    def buffers(self) -> Any:
        """The buffers at `global_step`. Each read copies them."""
        return self._read(self._buffers)

    @property
    def global_step(self) -> int:
        """The number of steps that the model has taken, over all restarts."""
        return self.flat.global_step

    @property
    def cursor(self) -> bytes | None:
        """The last cursor that this worker committed, in this process or an earlier one."""
        return self.flat.cursor

    @property
    def resumed(self) -> bool:
        """Whether the model was there before this worker opened it."""
        return self.flat.resumed

    @property
    def name(self) -> str:
        """The model's name on the server."""
        return self.flat.name

    @property
    def worker(self) -> str:
        """This worker's name."""
        return self.flat.worker

    @property
    def mode(self) -> Mode:
        """When rounds close, as it stood when this worker opened the model."""
        return self.flat.mode

    def step(
        self,
        grads: Any,
        *,
        lr: float | None = None,
        groups: Sequence[Group] | None = None,
        buffers: Any = None,
        values: Any = None,
        weight: float = 1.0,
        cursor: bytes | None = None,
        scalars: Mapping[str, Any] | None = None,
    ) -> Params:
        """Pushes gradients, waits for the round, and returns the new parameters.

        `grads` and `values` have the structure of `params`, and `buffers` that of `buffers`. In
        each, None leaves out a leaf or a whole node. The rest is as for `stepwell.Model.step`.
        """
        check_not_tracing()
        self.last_reply = self.flat.step(
            self._gradients(grads),
            lr=lr,
            groups=groups,
            buffers=self._buffers.to_arrays("buffers=", buffers),
            values=self._params.to_arrays("values=", values),
            weight=weight,
            cursor=cursor,
            scalars=scalars,
        )
        return self.params

    def skip(self, *, cursor: bytes | None = None) -> Params:
        """Sits this round out, waits for it, and returns the new parameters."""
        check_not_tracing()
        self.last_reply = self.flat.skip(cursor=cursor)
        return self.params

    def pull(self) -> Params:
        """Returns the model's latest parameters, without joining a round."""
        check_not_tracing()
        self.flat.pull()
        return self.params

    def close(self) -> None:
        """Says that this worker has finished. `params` stays readable."""
        self.flat.close()

    def __enter__(self) -> "Model[Params]":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """A clean exit closes the model. After an exception the worker keeps its seat."""
        self.flat.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        return (
            f"<stepwell.jax.Model {self.name!r}, worker {self.worker!r}, step {self.global_step}>"
        )

    def _read(self, tree: Tree) -> Any:
        check_not_tracing()
        return tree.from_arrays({**self.flat.params, **self.flat.buffers})

    def _gradients(self, grads: Any) -> dict[str, Array]:
        if grads is None:
            raise stepwell.InvalidArgument("the gradient is None; to sit a round out, call skip()")
        arrays = self._params.to_arrays("the gradient", grads)
        for name in self._params.integers.intersection(arrays):
            grad = np.asarray(arrays.pop(name))
            if grad.dtype != jax.dtypes.float0 and grad.any():
                raise stepwell.InvalidArgument(
                    f"leaf {name!r} holds integers, and has a gradient that is not zero; make it "
                    "an array of floats to train it, or set it with values="
                )
        return arrays
