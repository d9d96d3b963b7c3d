"""Stepwell for JAX: parameters and gradients are pytrees, and the server is the optimizer.

with stepwell.jax.open(client, "mlp", params, optimizer=stepwell.AdamW()) as model:
    params = model.params
    while model.global_step < steps:
        params = model.step(gradient(params, batch_at(model.global_step)))
"""

from stepwell.jax._model import Model, open
from stepwell.jax._paths import named

__all__ = ["Model", "named", "open"]
