"""McFadden's conditional logit, with the tests by which terms are added and dropped."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

_RIDGE = 1e-3  # a policy is no matter of chance, so a good score's weights would grow without end


class Logit:
    """`table` is (rows, candidates, terms), standardised. Only `filled` places are real."""

    def __init__(self, table: np.ndarray, filled: np.ndarray, chosen: np.ndarray) -> None:
        self._table = table - table[np.arange(len(table)), chosen][:, None]
        self._barred, self._chosen = np.asfortranarray(np.where(filled, 0, -np.inf)), chosen

    def weights(self, terms: list[int], start: np.ndarray) -> np.ndarray:
        table = np.ascontiguousarray(self._table[..., terms].T, float)  # rows last is far quicker
        settings = {"jac": True, "method": "BFGS", "options": {"maxiter": 60, "gtol": 5e-2}}
        return np.asarray(minimize(self._loss, start, (table,), **settings).x)

    def promise(self, terms: list[int], weights: np.ndarray) -> np.ndarray:
        """Rao's score test, for adding each term."""
        mean, weighted = self._moments(terms, weights, self._table)
        # Unlike @, einsum starts no threads, which would spin on a busy machine.
        variance = np.einsum("pt,pt->t", weighted, weighted).astype(float)
        shared = np.einsum("pk,pt->kt", weighted[:, terms], weighted).astype(float)
        known = np.linalg.solve(shared[:, terms] + _RIDGE * np.eye(len(terms)), shared)
        left = (variance - (shared * known).sum(axis=0)).clip(1e-4 * variance) + _RIDGE
        return np.asarray(np.square(mean.sum(axis=0)) / left)

    def weakest(self, terms: list[int], weights: np.ndarray) -> int:
        """By Wald's test."""
        weighted = self._moments(terms, weights, self._table[..., terms])[1].astype(float)
        covariance = np.linalg.inv(weighted.T @ weighted + _RIDGE * np.eye(len(terms)))
        return int(np.argmin(np.square(weights) / np.diag(covariance)))

    def _moments(
        self, terms: list[int], weights: np.ndarray, table: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's expected terms, and the deviations whose products sum to the information."""
        logits = self._table[..., terms] @ weights + self._barred
        chances = softmax(logits, axis=1).clip(1e-12).astype(np.float32)  # denormals are slow
        mean = np.einsum("rc,rct->rt", chances, table)
        weighted = (table - mean[:, None]) * np.sqrt(chances)[..., None]
        return mean, weighted.reshape(-1, table.shape[2])

    def _loss(self, weights: np.ndarray, table: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(np.einsum("t,tcr->cr", weights, table) + self._barred.T, axis=0)
        loss = _RIDGE * weights @ weights / 2 - logs[self._chosen, np.arange(logs.shape[1])].sum()
        return loss, _RIDGE * weights + np.einsum("cr,tcr->t", np.exp(logs), table)
