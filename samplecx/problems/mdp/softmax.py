"""Tabular and log-linear softmax policies. The last axis of `thetas`, `pi` and each result indexes the policies."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special


@dataclass(frozen=True, eq=False)
class Softmax:
    """The policy π(a|s) ∝ exp(theta[s, a]), or exp(theta · features[s, a]), over the available actions.

    A state's derivatives of log π are nonzero in one block of theta: the state's logits or, with features, all of it.
    """

    available: np.ndarray
    features: np.ndarray | None = None

    @property
    def block_size(self) -> int:
        return self.available.shape[1] if self.features is None else self.features.shape[2]

    @property
    def block_stride(self) -> int:
        return self.block_size if self.features is None else 0

    @property
    def parameter_count(self) -> int:
        return self.available.size if self.features is None else self.block_size

    @cached_property
    def max_feature_distance(self) -> float:
        """Return the maximum distance between the features of two actions of one state, which bounds the score."""
        if self.features is None:
            return math.sqrt(2) if self.available.sum(axis=1).max() > 1 else 0.0
        distances = (
            np.linalg.norm(self.features - self.features[:, [a]], axis=2) * self.available * self.available[:, [a]]
            for a in range(self.available.shape[1])
        )
        return float(max(map(np.max, distances)))

    def compute_derivative_norms(self, pi: np.ndarray) -> np.ndarray:
        """Return the maximum Frobenius norms of the first three derivatives of log `pi`, indexed by [order, policy]."""
        scores = self.compute_scores(pi)
        products = np.einsum("saib,scib->sacb", scores, scores)
        first = np.einsum("saab->sab", products)[self.available].max(axis=0)
        higher = [np.einsum("sab,scb,sacb->sb", pi, pi, products**order).max(axis=0) for order in (2, 3)]
        return np.sqrt(np.clip([first, *higher], 0, None))

    def compute_logits(self, thetas: np.ndarray) -> np.ndarray:
        """Return the logits of `thetas[parameter, policy]`, indexed by [state, action, policy]."""
        return thetas.reshape(*self.available.shape, -1) if self.features is None else self.features @ thetas

    def _compute_masked_logits(self, thetas: np.ndarray) -> np.ndarray:
        return np.where(self.available[..., None], self.compute_logits(thetas), -np.inf)

    def compute_log_probabilities(self, thetas: np.ndarray) -> np.ndarray:
        return special.log_softmax(self._compute_masked_logits(thetas), axis=1)

    def compute_probabilities(self, thetas: np.ndarray) -> np.ndarray:
        return special.softmax(self._compute_masked_logits(thetas), axis=1)

    def compute_scores(self, pi: np.ndarray) -> np.ndarray:
        """Return the gradient of log `pi`, indexed by [state, action, index in the block, policy]."""
        features = np.eye(self.block_size)[None] if self.features is None else self.features
        return features[..., None] - (features.mT @ pi)[:, None]

    def compute_dense_scores(self, pi: np.ndarray) -> np.ndarray:
        """Return the gradient of log `pi`, indexed by [state, action, parameter, policy]."""
        scores = self.compute_scores(pi)
        return _build_block_diagonal(scores) if self.features is None else scores

    def compute_curvatures(self, pi: np.ndarray) -> np.ndarray:
        """Return the Hessian of log `pi`, which is equal for all actions, indexed by [state, row, column, policy]."""
        scores = self.compute_scores(pi)
        return -np.einsum("sab,saib,sajb->sijb", pi, scores, scores)

    def sum_scores(self, pi: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the sum of the scores times `weights[state, action, ...]`, indexed by [parameter, ...]."""
        logit_cotangents = weights - pi * weights.sum(axis=1, keepdims=True)
        if self.features is None:
            return logit_cotangents.reshape(-1, *weights.shape[2:])
        return np.tensordot(self.features, logit_cotangents, axes=([0, 1], [0, 1]))

    def sum_curvatures(self, pi: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the sum of the curvatures times `weights[state, policy]`, indexed by [row, column, policy]."""
        blocks = self.compute_curvatures(pi) * weights[:, None, None]
        if self.features is not None:
            return blocks.sum(axis=0)
        return _build_block_diagonal(blocks).reshape(self.parameter_count, self.parameter_count, -1)


def _build_block_diagonal(blocks: np.ndarray) -> np.ndarray:
    """Expand `blocks[state, i, j, policy]` to [state, i, parameter, policy], with zeros outside each state's block."""
    state_count, size, _, policy_count = blocks.shape
    dense = np.zeros((state_count, size, state_count, size, policy_count))
    dense[np.arange(state_count), :, np.arange(state_count)] = blocks
    return dense.reshape(state_count, size, -1, policy_count)
