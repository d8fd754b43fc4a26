"""Agreement between true and predicted classes, and between true and predicted numbers."""

from collections import Counter
from collections.abc import Sequence

import numpy as np


def f1(n_right: float, n_predicted: float, n_true: float) -> float:
    return 2 * n_right / (n_predicted + n_true) if n_right else 0.0


def class_metrics(truth: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    true, guessed = Counter(truth), Counter(predicted)
    right = Counter(label for label, guess in zip(truth, predicted, strict=True) if label == guess)
    labels, n = sorted(true | guessed), len(truth)
    covariance = right.total() * n - sum(true[label] * guessed[label] for label in labels)
    spread = ((n * n - sum(k * k for k in true.values())) * (n * n - sum(k * k for k in guessed.values()))) ** 0.5
    return {
        "accuracy": right.total() / n,
        "f1": sum(f1(right[label], guessed[label], true[label]) for label in labels) / len(labels),  # macro
        "matthews": covariance / spread if spread else 0.0,
    }


def pearson(first: np.ndarray, second: np.ndarray) -> float:
    """0 if either side is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def spearman(first: np.ndarray, second: np.ndarray) -> float:
    def ranks(values: np.ndarray) -> np.ndarray:
        _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
        return (counts.cumsum() - (counts - 1) / 2)[group]  # ties share their mean rank

    return pearson(ranks(first), ranks(second))
