"""Stepwell for PyTorch: wrap the optimizer, and drop DistributedDataParallel.

optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3)
optimizer = stepwell.torch.RemoteOptimizer(net, optimizer, name="mnist")

Over slow links, `DiLoCo` takes many local steps for each of the server's. `Embedding`,
`EmbeddingBag` and `EmbeddingBagCollection` keep their rows on the server. `attach` loads a module
for serving, and follows its training. `Publisher` and `Subscriber` carry a module's weights from a
trainer to its replicas, sending only what has changed.
"""

from stepwell.torch._collection import EmbeddingBagCollection
from stepwell.torch._diloco import DiLoCo
from stepwell.torch._embedding import Embedding, EmbeddingBag
from stepwell.torch._export import load_export
from stepwell.torch._optimizer import RemoteOptimizer
from stepwell.torch._publisher import Publisher
from stepwell.torch._serving import Served, attach
from stepwell.torch._subscriber import Subscriber

__all__ = [
    "DiLoCo",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Publisher",
    "RemoteOptimizer",
    "Served",
    "Subscriber",
    "attach",
    "load_export",
]
