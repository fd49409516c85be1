"""A small numba program: functions that call each other, a ufunc and a parallel loop."""

import os

import numba
import numpy as np

CACHE = bool(os.environ.get("OWN_CACHE"))
WEIGHTS = np.linspace(0, 1, 16)


@numba.njit(cache=CACHE)
def distance(a, b):
    return np.sqrt(((a - b) ** 2 * WEIGHTS).sum())


@numba.njit(cache=CACHE)
def nearest(point, centres):
    return np.argmin(np.array([distance(point, centre) for centre in centres]))


@numba.njit(cache=CACHE, parallel=True)
def assign(points, centres):
    labels = np.empty(len(points), np.int64)
    for i in numba.prange(len(points)):
        labels[i] = nearest(points[i], centres)
    return labels


@numba.njit(cache=CACHE)
def means(points, labels, count):
    centres = np.zeros((count, points.shape[1]))
    for point, label in zip(points, labels):  # noqa: B905
        centres[label] += point / (labels == label).sum()
    return centres


@numba.vectorize(["float64(float64)"], cache=CACHE)
def softened(x):
    return x / (1 + abs(x))


points = softened(np.random.default_rng(0).normal(size=(200, 16)))
centres = points[:4].copy()
for _ in range(3):
    centres = means(points, assign(points, centres), 4)
print("RESULT", round(centres.sum(), 6))
