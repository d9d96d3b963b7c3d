"""A DLRM-style model of film ratings, with its tables on the server or in this process.

dlrm.py trains and serves it. The ratings are those of movielens.py.
"""

import torch
from movielens import INIT_STD, NO_GENRE, Ratings
from torch import nn

import stepwell.torch

DIM = 16
FEATURES = ("users", "films", "genres")
PENALTY = 0.1
FEWEST_RATINGS = 3  # Lower counts look alike, since training never shows a film that has none.


class LocalBags(nn.Module):
    """A copy of `served_bags` in torch.nn's modules, with rows for the ids in `splits`."""

    @torch.no_grad()
    def __init__(self, served: nn.Module, *splits: Ratings) -> None:
        super().__init__()
        self.bags = nn.ModuleDict()
        sizes = {name: 1 + max(int(getattr(s, name).max()) for s in splits) for name in FEATURES}
        every_id = {name: torch.arange(size)[:, None] for name, size in sizes.items()}
        for name, rows in served(every_id).items():
            padding = NO_GENRE if name == "genres" else None
            self.bags[name] = nn.EmbeddingBag.from_pretrained(
                rows, freeze=False, sparse=True, padding_idx=padding
            )

    def forward(self, features: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: bag(features[name]) for name, bag in self.bags.items()}


def served_bags() -> nn.Module:
    return stepwell.torch.EmbeddingBagCollection(
        dict.fromkeys(FEATURES, stepwell.Table(DIM, init=stepwell.Normal(INIT_STD))),
        mode="mean",
        table_options={"genres": {"padding_idx": NO_GENRE}},
    )


class Dlrm(nn.Module):
    """One MLP embeds the numbers. Another reads all the embeddings, and their dot products."""

    def __init__(self, bags: nn.Module, train: Ratings) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.bags = bags
        self.bottom = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, DIM))
        vectors = len(FEATURES) + 1
        self.pairs = torch.triu_indices(vectors, vectors, 1)
        width = vectors * DIM + self.pairs.shape[1]
        self.top = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))
        self.mean = train.stars.mean().item()
        self.seen = [ids.sort().values for ids in (train.users, train.films)]

    def forward(self, batch: Ratings) -> tuple[torch.Tensor, torch.Tensor]:
        """The mean squared error, and the mean squared length of the embeddings behind it."""
        pooled = self.bags(
            {"users": batch.users[:, None], "films": batch.films[:, None], "genres": batch.genres}
        )
        vectors = torch.stack([self.bottom(self.numbers(batch)), *pooled.values()], 1)
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        # The products also count directly, since so few ratings cannot teach an MLP to add them.
        correction = self.top(torch.cat([vectors.flatten(1), products], 1))[:, 0]
        guess = self.mean + products.sum(1) + correction
        return (guess - batch.stars).square().mean(), vectors[:, 1:].square().sum((1, 2)).mean()

    def numbers(self, batch: Ratings) -> torch.Tensor:
        """How many ratings the user has given, and the film has had, on a log scale."""
        counts = [
            torch.searchsorted(seen, ids, right=True) - torch.searchsorted(seen, ids)
            for seen, ids in zip(self.seen, (batch.users, batch.films), strict=True)
        ]
        return torch.stack(counts, 1).clamp(min=FEWEST_RATINGS).log1p() / 4 - 1

    def new_optimizer(self) -> torch.optim.Optimizer:
        dense = [*self.bottom.parameters(), *self.top.parameters()]
        return torch.optim.Adagrad(
            [{"params": dense, "lr": 0.005}, {"params": self.bags.parameters(), "lr": 0.05}]
        )

    def learn(self, optimizer: torch.optim.Optimizer, batch: Ratings) -> None:
        error, length = self(batch)
        optimizer.zero_grad()
        (error + PENALTY * length).backward()
        optimizer.step()

    @torch.no_grad()
    def rmse(self, ratings: Ratings) -> float:
        return float(self(ratings)[0].sqrt())
