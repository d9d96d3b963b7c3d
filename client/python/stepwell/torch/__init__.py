"""Stepwell for PyTorch: wrap the optimizer, and drop DistributedDataParallel.

optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
optimizer = stepwell.torch.RemoteOptimizer(net, optimizer, name="mnist")

Over slow links, `DiLoCo` takes many local steps for each of the server's. `Embedding` and
`EmbeddingBag` keep their rows on the server.
"""

from stepwell.torch._diloco import DiLoCo
from stepwell.torch._embedding import Embedding, EmbeddingBag
from stepwell.torch._export import load_export
from stepwell.torch._optimizer import RemoteOptimizer

__all__ = ["DiLoCo", "Embedding", "EmbeddingBag", "RemoteOptimizer", "load_export"]
