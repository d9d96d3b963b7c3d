"""The workers' ranks and devices, and their collectives for all but gradients."""

import os
import secrets
import time
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.distributed import _sync_ddp_if_available
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_only
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import rendezvous

import stepwell

T = TypeVar("T")

_PAUSE = 0.02  # In seconds.


class Workers(ParallelStrategy):
    """One worker acts as Lightning's single device does, and several as its DDP with no wrapper.

    Several workers share a gloo group, for metrics and for the decisions of callbacks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.num_nodes = 1  #: The Trainer sets it.

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def root_device(self) -> torch.device:
        return self._devices[self.local_rank if len(self._devices) > 1 else 0]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def set_world_ranks(self) -> None:
        if isinstance(self._cluster, LightningEnvironment):
            if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
                self.cluster_environment = _RanksInEnvironment()
            else:
                self._cluster.set_global_rank(self.node_rank * len(self._devices) + self.local_rank)
                self._cluster.set_world_size(self.num_nodes * len(self._devices))
        rank_zero_only.rank = self.global_rank  # type: ignore[attr-defined]

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.is_distributed:
            reset_seed()  # As Lightning's DDP does, so that a script draws the same numbers.
            if not dist.is_initialized():
                _join_group(self._cluster)

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        if self.is_distributed and trainer.state.fn != TrainerFn.FITTING:
            assert self.model is not None
            _sync_module_states(self.model)

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        if self._has_group:
            dist.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        box = [obj]
        if self._has_group:
            dist.broadcast_object_list(box, src)
        return box[0]

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self._has_group and isinstance(tensor, torch.Tensor):
            return _sync_ddp_if_available(tensor, group, reduce_op)
        return tensor

    def _configure_launcher(self) -> None:
        if self.is_distributed and not self._cluster.creates_processes_externally:
            self._launcher = _SubprocessScriptLauncher(
                self._cluster, len(self._devices), self.num_nodes
            )

    @property
    def _has_group(self) -> bool:
        return self.is_distributed and dist.is_initialized()

    @property
    def _cluster(self) -> ClusterEnvironment:
        assert self.cluster_environment is not None
        return self.cluster_environment

    @property
    def _devices(self) -> list[torch.device]:
        assert self.parallel_devices is not None
        return self.parallel_devices


class _RanksInEnvironment(TorchElasticEnvironment):
    """For workers that were given RANK and WORLD_SIZE by something other than torchrun."""

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))


def _join_group(cluster: ClusterEnvironment) -> None:
    os.environ["MASTER_ADDR"] = cluster.main_address
    os.environ["MASTER_PORT"] = str(cluster.main_port)
    store, rank, size = next(rendezvous("env://", cluster.global_rank(), cluster.world_size()))
    # torchrun's store outlives a restart, and gloo would find dead workers' addresses in it.
    fresh = PrefixStore(_agree_on_prefix(store, rank, size), store)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size)


def _agree_on_prefix(store: Store, rank: int, size: int) -> str:
    """Returns a name that all the live workers have, and that no earlier ones had.

    torchrun's count of restarts will not do, as each machine keeps its own.
    """
    token = f"stepwell/{secrets.token_hex(8)}"
    if rank > 0:
        store.set(f"stepwell/asker/{rank}", token)
        prefix = store.get(token).decode()
        store.set(f"{prefix}/heard/{rank}", "")
        return prefix
    deadline = time.monotonic() + default_pg_timeout.total_seconds()
    for other in range(1, size):
        while not store.check([f"{token}/heard/{other}"]):
            if time.monotonic() > deadline:
                raise stepwell.Timeout(f"worker {other} has not started")
            store.set(store.get(f"stepwell/asker/{other}").decode(), token)
            time.sleep(_PAUSE)
    return token
