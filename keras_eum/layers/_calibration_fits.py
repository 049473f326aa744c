"""Logistic fits whose slope stays positive, so that calibration never reverses a ranking.

A slope `a` has the prior `k * (a - log a)`, in units of the slope that is expected. That is
convex, is infinite at zero, and keeps the fit finite where the classes separate.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

# Strengths of the priors. They matter only for a label with a handful of rows.
_TOWARD_EXPECTED_SCALE = 0.5
_TOWARD_SHARED_SCALE = 2.0
_TOWARD_SHARED_OFFSET = 0.25
_TOWARD_NO_CLASS_OFFSET = 0.25
_TOWARD_SHARED_TEMPERATURE = 8.0
# Of the expected slope. Any flatter, and float32 would round the ranking away.
_FLATTEST = 1e-3
_BRIER_WEIGHT = 4.0
_BINS, _SAMPLED_ROWS, _SAMPLED_ENTRIES = 4096, 2000, 2**17


class Fit(NamedTuple):
    scale: np.ndarray
    offset: np.ndarray
    cost: float  # minus the log posterior, to compare fits of the same rows


def fit(z: np.ndarray, y: np.ndarray, w: np.ndarray, *, multiclass: bool) -> Fit:
    """A scale and an offset for each column of scores, whose slope is expected to be about 1."""
    if multiclass:
        return _fit_softmax(z, y, w)
    shared = _fit_pooled(z, y, w)
    if y.shape[1] == 1:
        return shared
    start = np.tile([1.0, 0.0], (y.shape[1], 1))
    priors = _TOWARD_SHARED_SCALE, _TOWARD_SHARED_OFFSET
    own = _logistic_regressions(z * shared.scale, y, w, start, *priors, base=shared.offset)
    return Fit(own.scale * shared.scale, own.offset + shared.offset, own.cost)


def misfit(z: np.ndarray, y: np.ndarray, w: np.ndarray, *, multiclass: bool) -> float:
    """How badly the best fit does. Log loss alone would be decided by a few extreme rows."""
    found = fit(z, y, w, multiclass=multiclass)
    u = z * found.scale + found.offset
    p = special.softmax(u, axis=1) if multiclass else special.expit(u)
    return found.cost + _BRIER_WEIGHT * float((w * (p - y) ** 2).sum())


def condensed(
    outputs: np.ndarray, y: np.ndarray, w: np.ndarray, *, multiclass: bool
) -> tuple[np.ndarray, ...]:
    """Fewer rows that tell the same, for trial fits: a sample, or entries pooled by score."""
    if multiclass:
        size = max(_SAMPLED_ROWS, _SAMPLED_ENTRIES // y.shape[1])
        rows = np.sort(np.random.default_rng(0).permutation(len(y))[:size])
        return outputs[rows], y[rows], w[rows]
    outputs, y, w = (np.broadcast_to(part, y.shape).ravel() for part in (outputs, y, w))
    pools = (outputs[:: len(y) // _SAMPLED_ENTRIES + 1], outputs[y > 0.5])
    quantiles = np.linspace(0, 1, _BINS // 2)
    levels = [np.quantile(pool, quantiles, method="lower") for pool in pools if pool.size]
    edges = np.unique(np.concatenate([*levels, [outputs.min()]]))
    bins = np.searchsorted(edges, outputs, side="right") - 1
    total, positives = np.bincount(bins, w), np.bincount(bins, w * y)
    used = total > 0
    return edges[used, None], (positives[used] / total[used])[:, None], total[used, None]


def _fit_pooled(z: np.ndarray, y: np.ndarray, w: np.ndarray) -> Fit:
    z, y, w = (np.broadcast_to(part, y.shape).reshape(-1, 1) for part in (z, y, w))
    # Platt's targets: half a row of the other kind, so that no fit is ever certain.
    positives, negatives = (w * y).sum(), (w * (1 - y)).sum()
    y = y * (positives + 0.5) / (positives + 1) + (1 - y) * 0.5 / (negatives + 1)
    middle = np.average(z, weights=w)
    # A flat start has full curvature, however extreme the scores.
    start = np.array([[0.1, special.logit(np.average(y, weights=w)) - 0.1 * middle]])
    return _logistic_regressions(z, y, w, start, _TOWARD_EXPECTED_SCALE, 0.0)


def _logistic_regressions(
    z: np.ndarray,
    y: np.ndarray,
    w: np.ndarray,
    theta: np.ndarray,
    on_scale: float,
    on_offset: float,
    base: np.ndarray | float = 0.0,
) -> Fit:
    """Damped Newton steps on `theta`, a scale and an offset for each column, all at once."""

    def loss(theta: np.ndarray) -> np.ndarray:
        scale, offset = theta.T
        u = z * scale + offset + base
        prior = on_scale * (scale - np.log(scale)) + on_offset * offset**2 / 2
        return (w * (np.logaddexp(0, u) - y * u)).sum(0) + prior

    current = loss(theta)
    for _ in range(100):
        scale, offset = theta.T
        p = special.expit(z * scale + offset + base)
        error, curve = w * (p - y), w * p * (1 - p)
        by_scale = (error * z).sum(0) + on_scale * (1 - 1 / scale)
        by_offset = error.sum(0) + on_offset * offset
        # Solving for the offset first stays exact where scores are far from zero.
        mass = curve.sum(0) + on_offset + 1e-12
        centre = (curve * z).sum(0) / mass
        spread = (curve * (z - centre) ** 2).sum(0) + on_offset * centre**2 + on_scale / scale**2
        shrink = np.minimum((by_scale - centre * by_offset) / spread, 0.9 * scale)
        shrink = np.minimum(shrink, scale - _FLATTEST)
        step = np.stack([shrink, by_offset / mass - centre * shrink], axis=-1)
        if (step[:, 0] * by_scale + step[:, 1] * by_offset).max() < 1e-7:
            break
        for _ in range(60):
            trial = loss(theta - step)
            worse = trial > current + 1e-9
            if not worse.any():
                break
            step[worse] /= 2
        theta, current = theta - step, trial
    return Fit(theta[:, 0], theta[:, 1], float(current.sum()))


def _fit_softmax(z: np.ndarray, y: np.ndarray, w: np.ndarray) -> Fit:
    """A shared scale, each class's departure from it, and class offsets."""
    classes, total = y.shape[1], w.sum()
    masses = w * (y * total + 0.5 / classes) / (total + 0.5)
    sizes = masses.sum(0) + 1
    # A class's own scale turns about its typical score, so that it does not act as an offset.
    pivots = (masses * z).sum(0) / sizes
    # Rescaling by each parameter's rough curvature lets L-BFGS reach rare classes too.
    curvatures = [[w.sum() / 4 + 1], sizes + _TOWARD_SHARED_TEMPERATURE, sizes]
    units = 1 / np.sqrt(np.concatenate(curvatures))

    def parameters(scaled: np.ndarray) -> tuple[np.ndarray, ...]:
        log_shared, log_own, own_offset = np.split(scaled * units, [1, 1 + classes])
        shared, scale = np.exp(log_shared), np.exp(log_shared + log_own)
        return scale, own_offset - pivots * (scale - shared), shared, log_own, own_offset

    def loss(scaled: np.ndarray) -> tuple[float, np.ndarray]:
        scale, offset, shared, log_own, own_offset = parameters(scaled)
        u = z * scale + offset
        u -= u.max(axis=1, keepdims=True)
        odds = np.exp(u)
        sums = odds.sum(axis=1, keepdims=True)
        error = odds * (w / sums) - masses
        by_offset = error.sum(0)
        by_own = (np.einsum("nm,nm->m", error, z) - pivots * by_offset) * scale
        value = (w * np.log(sums)).sum() - np.einsum("nm,nm->", masses, u)
        value += _TOWARD_EXPECTED_SCALE * (shared - np.log(shared)).sum()
        value += _TOWARD_SHARED_TEMPERATURE * log_own @ log_own / 2
        value += _TOWARD_NO_CLASS_OFFSET * own_offset @ own_offset / 2
        slopes = (
            by_own.sum() + pivots @ by_offset * shared + _TOWARD_EXPECTED_SCALE * (shared - 1),
            by_own + _TOWARD_SHARED_TEMPERATURE * log_own,
            by_offset + _TOWARD_NO_CLASS_OFFSET * own_offset,
        )
        return value, np.concatenate(slopes) * units

    widths = np.repeat([-np.log(_FLATTEST), 3, np.inf], [1, classes, classes]) / units
    bounds = optimize.Bounds(-widths, widths)
    found = optimize.minimize(
        loss, 0 * units, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-7}
    )
    scale, offset, *_ = parameters(found.x)
    return Fit(scale, offset, float(found.fun))
