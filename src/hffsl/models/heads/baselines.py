"""The scoring rules of the four baselines."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from hffsl.models.heads.support import Baseline, ScoreFunction, compute_prototypes, get_support_mask

ATTENTION_STEPS = 2


class PrototypicalNetwork(Baseline):
    """Snell, Swersky and Zemel (2017): the nearest class mean."""

    def fit(self, support: Tensor) -> ScoreFunction:
        means = compute_prototypes(support)
        offsets = 1 - means.square().mean(dim=1) / 2

        def score(queries: Tensor) -> Tensor:
            """1 - |query - mean|^2 / 2d."""
            products = torch.addmm(offsets, queries / self.dim, means.T)
            return products - queries.square().mean(dim=1, keepdim=True) / 2

        return score


class MatchingNetwork(Baseline):
    """Vinyals et al. (2016): cosine attention over all support images.

    It has no context embedding, as in that paper's Omniglot experiments.
    """

    def fit(self, support: Tensor) -> ScoreFunction:
        # Shots first, so that the sum below runs over contiguous rows of classes.
        keys = self.scale * normalize(support.transpose(0, 1), dim=2).flatten(0, 1)
        padding_bias = -1e4 * (~get_support_mask(support)).T.flatten().to(keys)

        def score(queries: Tensor) -> Tensor:
            """The softmax of scale * score is the attention, summed over each class."""
            logits = torch.addmm(padding_bias, normalize(queries), keys.T)
            return torch.logsumexp(logits.unflatten(1, (-1, len(support))), dim=1) / self.scale

        return score


class PrototypeMatchingNetwork(Baseline):
    """Wang et al. (2018): prototypes and queries with context embeddings."""

    def __init__(self, dim: int, scale: float) -> None:
        super().__init__(dim, scale)
        self.context = nn.LSTM(dim, dim, bidirectional=True)
        self.reader = nn.LSTMCell(2 * dim, dim)

    def fit(self, support: Tensor) -> ScoreFunction:
        means = compute_prototypes(support)
        forward_states, backward_states = self.context(means)[0].chunk(2, dim=1)
        prototypes = means + forward_states + backward_states
        keys = normalize(prototypes)

        def score(queries: Tensor) -> Tensor:
            """Refine each query by attention over the prototypes, and return its cosines."""
            state, cell = queries, torch.zeros_like(queries)
            for _ in range(ATTENTION_STEPS):
                attention = (self.scale * normalize(state) @ keys.T).softmax(dim=1)
                readout = torch.cat([queries, attention @ prototypes], dim=1)
                residual, cell = self.reader(readout, (state, cell))
                state = queries + residual
            return normalize(state) @ keys.T

        return score


class RidgeRegression(Baseline):
    """R2D2 (Bertinetto et al., 2019): ridge regression from the support set to its classes.

    Embeddings are normalized first, or classes with large norms would be predicted too often.
    """

    def __init__(self, dim: int, scale: float) -> None:
        super().__init__(dim, scale)
        self.log_ridge = nn.Parameter(torch.tensor(0.0))

    def fit(self, support: Tensor) -> ScoreFunction:
        """Solved in feature space, so the cost is linear in the class count."""
        mask = get_support_mask(support)
        with_bias = torch.cat([self._normalize(support), mask[:, :, None]], dim=2)
        rows, ridge = with_bias.flatten(0, 1), self.log_ridge.exp()
        # Means instead of sums: the ridge that suits an episode then suits any number of classes.
        moments = rows.T @ rows / mask.sum() + ridge * torch.eye(self.dim + 1).to(rows)
        weights = torch.linalg.solve(moments, with_bias.sum(dim=1).T / mask.sum())
        weights = weights * (len(support) * (1 + ridge) / self.dim)

        def score(queries: Tensor) -> Tensor:
            return torch.addmm(weights[-1], self._normalize(queries), weights[:-1])

        return score

    def _normalize(self, embeddings: Tensor) -> Tensor:
        return nn.functional.normalize(embeddings, dim=-1) * math.sqrt(self.dim)


BASELINES: dict[str, type[Baseline]] = {
    "pn": PrototypicalNetwork,
    "mn": MatchingNetwork,
    "pmn": PrototypeMatchingNetwork,
    "r2d2": RidgeRegression,
}
"""By their names in `pretrain.method`."""
