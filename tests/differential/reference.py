"""What a script does under DDP in place of the things that Stepwell's server does for it."""

import torch
from torch import distributed, nn


def mean(value):
    """Over the ranks, as `scalars=` gives it."""
    total = value.detach().clone()
    distributed.all_reduce(total)
    return total / distributed.get_world_size()


def average_statistics(module):
    """Stepwell's stated difference from DDP, which keeps rank 0's running statistics."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm1d):
            layer.running_mean.copy_(mean(layer.running_mean))
            layer.running_var.copy_(mean(layer.running_var))


def clip_norm(params, limit):
    """`clip_grad_norm_`, which does not take sparse gradients itself."""
    grads = _stored_gradients(params)
    factor = (limit / (nn.utils.get_total_norm(grads) + 1e-6)).clamp(max=1)
    for grad in grads:
        grad.mul_(factor)


def clip_value(params, limit):
    """`clip_grad_value_`, likewise."""
    for grad in _stored_gradients(params):
        (torch.view_as_real(grad) if grad.is_complex() else grad).clamp_(-limit, limit)


def _stored_gradients(params):
    used = [param for param in params if param.grad is not None]
    for param in used:
        if param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    return [param.grad.values() if param.grad.is_sparse else param.grad for param in used]
