"""Stepwell for PyTorch: wrap the optimizer, and drop DistributedDataParallel.

optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
optimizer = stepwell.torch.RemoteOptimizer(net, optimizer, name="mnist")
"""

from stepwell.torch._optimizer import RemoteOptimizer

__all__ = ["RemoteOptimizer"]
