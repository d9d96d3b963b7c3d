"""Many tables of bags behind one lookup, as TorchRec's module of the same name has them."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

import stepwell
from stepwell.torch import _torchrec
from stepwell.torch._bags import Bags, joined, refusal
from stepwell.torch._embedding import EmbeddingBag, fetch_all, prefetch_all
from stepwell.torch._hooks import uncompiled

_SERVER_DEVICES = ("cpu", "disk")


@dataclass(frozen=True)
class _Config:
    """Has the fields that models read in an `EmbeddingBagConfig`, for a `stepwell.Table`."""

    name: str
    embedding_dim: int
    feature_names: list[str]


class EmbeddingBagCollection(nn.Module):
    """Stands in for TorchRec's. Each table is an `EmbeddingBag` in `embedding_bags`.

    Args:
        tables: TorchRec's `EmbeddingBagConfig`s. Or `stepwell.Table`s by name, each for the feature
            of that name.
        is_weighted: Whether the inputs have a weight for each id.
        device: "cpu" or "disk", for where the server keeps the rows. Any other is PyTorch's device
            for the outputs.
        table_options: Options for single tables, by their names. They override `options`.
        **options: Those of `EmbeddingBag`, such as `optimizer` and `max_rows`, for every table.
            They override what `tables` say. `mode` is "sum" if neither gives it.
    """

    def __init__(
        self,
        tables: Sequence[Any] | Mapping[str, stepwell.Table],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        table_options: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._is_weighted = is_weighted
        self._configs = _configs_of(tables)
        own = table_options or {}
        for name in own.keys() - {config.name for config in self._configs}:
            raise refusal(name, "it is in table_options, and not in tables")
        if device in _SERVER_DEVICES:
            options["device"] = device
        self.embedding_bags = nn.ModuleDict()
        for config in self._configs:
            if not isinstance(config.name, str) or not config.name or "." in config.name:
                raise refusal(config.name, "its name must be text that is not empty, with no dot")
            if config.name in self.embedding_bags:
                raise refusal(config.name, "it comes twice; give each table a name of its own")
            given = {"include_last_offset": True, **options, **own.get(config.name, {})}
            if isinstance(tables, Mapping):
                given = {"mode": "sum", **vars(tables[config.name]), **given}
                bag = EmbeddingBag(given.pop("dim"), **given)
            else:
                config.feature_names = config.feature_names or [config.name]
                bag = EmbeddingBag(**_torchrec.bag_options(config, given))
            # ModuleDict itself refuses the names of its methods, and "items" is a usual table.
            self.embedding_bags._modules[config.name] = bag
        # Models are made on the meta device to spare their tables' memory, and these take none.
        if device not in (None, *_SERVER_DEVICES) and torch.device(device).type != "meta":
            self.to(device)
        self._features = [name for config in self._configs for name in config.feature_names]
        uses = collections.Counter(self._features)
        self._keys = [
            name if uses[name] == 1 else f"{name}@{config.name}"
            for config in self._configs
            for name in config.feature_names
        ]

    @property
    def device(self) -> torch.device:
        """The device of the outputs."""
        return next(self.parameters()).device

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted

    @uncompiled
    def forward(self, features: Any) -> Any:
        """Pools each feature's bags, with one lookup for all the tables.

        A `KeyedJaggedTensor` gives a `KeyedTensor`. A dict by feature gives a dict, and holds the
        arguments of `nn.EmbeddingBag`: ids in two dimensions, `(ids, offsets)` with an offset for
        each bag, or `(ids, offsets, weights)`. A feature that is in several tables comes out under
        "feature@table" for each.
        """
        parts = self._bags(features)
        bags = {table: joined(own) for table, own in parts.items()}
        fetched = fetch_all({table: table._wanted(own) for table, own in bags.items()})
        pooled: list[torch.Tensor] = []
        for table, own in parts.items():
            sums = table._pool(bags[table], fetched[table])
            pooled += [sums] if len(own) == 1 else sums.split([len(each.ends) for each in own])  # type: ignore[no-untyped-call]
        if isinstance(features, Mapping):
            return dict(zip(self._keys, pooled, strict=True))
        floats = {key: each.float() for key, each in zip(self._keys, pooled, strict=True)}
        return _torchrec.keyed_tensor(floats, self._features, features)

    @uncompiled
    def prefetch(self, features: Any) -> None:
        """As `Embedding.prefetch`, with the argument of the later forward pass."""
        parts = self._bags(features)
        prefetch_all({table: table._wanted(joined(own)) for table, own in parts.items()})

    def _bags(self, features: Any) -> dict[EmbeddingBag, list[Bags]]:
        """For each table, the bags of each of its features."""
        tables = [cast(EmbeddingBag, table) for table in self.embedding_bags.values()]
        names = [table._table_name() for table in tables]
        is_keyed = hasattr(features, "stride_per_key")
        if is_keyed:
            features = _torchrec.features_of(features, names, self._is_weighted)
        elif not isinstance(features, Mapping):
            raise stepwell.InvalidArgument(
                f"the features must be a KeyedJaggedTensor or a dict, not {type(features).__name__}"
            )
        return {
            table: [
                table._bags(*self._arguments(name, features, feature), is_keyed)
                for feature in config.feature_names
            ]
            for table, name, config in zip(tables, names, self._configs, strict=True)
        }

    def _arguments(
        self, table: str, features: Mapping[str, Any], name: str
    ) -> tuple[Any, Any, Any]:
        """A feature's ids, offsets and weights."""
        if name not in features:
            raise refusal(table, f"its feature {name!r} is not among the inputs {list(features)}")
        given = features[name] if isinstance(features[name], tuple) else (features[name],)
        if not 1 <= len(given) <= 3:
            raise refusal(table, f"feature {name!r} must be ids, then any offsets and weights")
        ids, offsets, weights = (*given, None, None)[:3]
        if (weights is not None) != bool(self._is_weighted):
            raise refusal(
                table,
                f"feature {name!r} has {'no ' if weights is None else ''}weights, and the "
                f"collection was made with is_weighted={self._is_weighted}",
            )
        return ids, offsets, weights


def _configs_of(tables: Sequence[Any] | Mapping[str, stepwell.Table]) -> list[Any]:
    if isinstance(tables, Mapping):
        if tables and all(isinstance(table, stepwell.Table) for table in tables.values()):
            return [_Config(name, table.dim, [name]) for name, table in tables.items()]
    elif tables and all(hasattr(config, "pooling") for config in tables):
        return list(tables)
    raise stepwell.InvalidArgument(
        "tables must be a list of TorchRec's EmbeddingBagConfigs, or a dict of stepwell.Tables, "
        "and not empty"
    )
