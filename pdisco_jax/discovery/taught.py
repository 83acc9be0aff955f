"""Learns the foreground, or the parts, from a few photos' masks and many photos that have none."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import softmax

from pdisco_jax.runtime import resampling

Rows = Float[np.ndarray, "rows width"]
Linear = Float[np.ndarray, "channels width+1"]  # each channel's weights, then its bias

FINER = 2  # than the patches, along a side: where the lessons are fitted, so that thin parts survive
_L2 = 0.15  # for one view. It falls as views are added
_BALANCE = 0.5  # the power of its rarity that weights a part
_UNBALANCE = 0.4  # how much of that is then taken out of the biases, or small parts would swell
_GUESSED_VIEWS = 6  # that all the photos with no mask weigh as much as, at least
_CORRECTED = 4.0  # the weight of a place that the model had wrong
_NEAR, _MOST_COMPARED = 0.4, 8192  # a cosine, and the lessons' patches
_STEPS = 60


class Lessons(NamedTuple):
    """The photos that have masks. Channels are the parts, and then the background."""

    tokens: Float[np.ndarray, "views grid grid width"]
    shares: Float[
        np.ndarray, "channels views finer finer"
    ]  # They sum to under 1 where pixels are unlabelled.


class Guesses(NamedTuple):
    """What a model makes of the photos before it is taught."""

    of_lessons: Float[np.ndarray, "channels views finer finer"]
    of_others: Float[np.ndarray, "channels rows"]


def fit(lessons: Lessons, others: Rows, guesses: Guesses | None = None) -> Linear:
    """A multinomial logistic regression on the lessons, and on guesses for the other photos' patches.

    An earlier model's guesses stand, except on patches like those that the lessons correct. Where there are
    none, or the lessons correct nearly all, the regression trains on its own.
    """
    mean, deviation, views = others.mean(axis=0), others.std(axis=0).mean(), len(lessons.tokens)
    tokens, others = (lessons.tokens - mean) / deviation, (others - mean) / deviation
    balance = (lessons.shares.mean(axis=(1, 2, 3)) + 1e-3) ** (0 if guesses else -_BALANCE)
    shares, l2, is_new = lessons.shares * balance[:, None, None, None], _L2 / views, True
    if guesses:
        is_corrected = np.minimum(guesses.of_lessons, shares).sum(axis=0) < 0.4 * shares.sum(axis=0)
        guessed = guesses.of_others * ~_resemble(others, tokens, is_corrected[:, ::FINER, ::FINER])
        guessed *= max(_GUESSED_VIEWS / views, 0.5) * shares.sum() / max(guessed.sum(), 1)
        is_new = is_corrected.sum() > 0.7 * shares[:-1].sum()
        shares = shares * np.where(is_corrected, _CORRECTED, 1)
        # So many guesses need little penalty. An outline keeps more, since colour will mend it.
        slight = l2 / 10 if len(shares) == 2 else _L2 / 500
        linear = _regression(Lessons(tokens, shares), slight, others, guessed, steps=2 * _STEPS)
    else:
        linear = _regression(Lessons(tokens, shares), l2)
    if is_new:
        guessed = softmax(2 * _logits(linear, others), axis=0) * balance[:, None]
        guessed *= 0.5 * shares.sum() / guessed.sum()
        linear = _regression(Lessons(tokens, shares), l2, others, guessed, linear, _STEPS // 2)
    weights, biases = linear[:, :-1] / deviation, linear[:, -1] - _UNBALANCE * np.log(balance)
    return np.column_stack([weights, biases - weights @ mean]).astype(np.float32)


def mirrored_parts(plain: Lessons, flipped: Lessons, names: Sequence[str]) -> Int[np.ndarray, " channels"]:
    """What each channel becomes in a flipped photo, where a left wing is a right one.

    Names decide if they tell sides apart. Otherwise two parts trade places if each is taken for the other.
    """
    places = np.arange(len(names) + 1)
    if pairs := {
        n: names.index(x) for n, name in enumerate(names) if (x := _other_side(name)) != name and x in names
    }:
        places[list(pairs)] = list(pairs.values())
        return places
    mean, deviation = plain.tokens.mean(axis=(0, 1, 2)), plain.tokens.std()
    rarity = (plain.shares.mean(axis=(1, 2, 3), keepdims=True) + 1e-3) ** -_BALANCE
    linear = _regression(
        Lessons((plain.tokens - mean) / deviation, plain.shares * rarity),
        _L2 / len(plain.tokens),
        steps=_STEPS // 2,
    )
    found = softmax(_logits(linear, (flipped.tokens - mean) / deviation), axis=0)
    confusion = flipped.shares[..., ::FINER, ::FINER].reshape(len(places), -1) @ found.T
    taken_for = np.append(confusion[:-1, :-1].argmax(axis=1), len(names))
    return np.where((taken_for[taken_for] == places) & confusion.any(axis=1), taken_for, places)


def _other_side(name: str) -> str:
    sides = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "L": "R", "l": "r"}
    sides |= {right: left for left, right in sides.items()}
    return re.sub(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", lambda word: sides.get(word[0], word[0]), name)


def _resemble(others: Rows, tokens: np.ndarray, is_corrected: np.ndarray) -> Bool[np.ndarray, " rows"]:
    """Whether each row's nearest token is a corrected one, and near."""
    step = -(-is_corrected.size // _MOST_COMPARED)
    rows = others, tokens.reshape(is_corrected.size, -1)[::step]
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in rows)
    cosines = first @ second.T
    return is_corrected.ravel()[::step][cosines.argmax(axis=1)] & (cosines.max(axis=1) > _NEAR)


def _logits(linear: Linear, tokens: np.ndarray) -> Float[np.ndarray, "channels rows"]:
    return linear[:, :-1] @ tokens.reshape(-1, tokens.shape[-1]).T + linear[:, -1:]


def _regression(
    lessons: Lessons,
    l2: float,
    others: Rows | None = None,
    guessed: Float[np.ndarray, "channels rows"] | None = None,
    start: Linear | None = None,
    steps: int = _STEPS,
) -> Linear:
    """Minimises the cross-entropy by L-BFGS. The lessons' logits are enlarged, as a prediction's are."""
    from scipy.optimize import minimize

    (_, grid, _, width), channels = lessons.tokens.shape, len(lessons.shares)
    tokens, enlarging = lessons.tokens.reshape(-1, width), resampling.bilinear(grid, FINER * grid)
    others, guessed = (
        (tokens[:0], np.zeros((channels, 0))) if others is None or guessed is None else (others, guessed)
    )
    total = lessons.shares.sum() + guessed.sum()
    shares, guessed = ((x / total).astype(np.float32) for x in (lessons.shares, guessed))
    scales = np.append(np.ones(width), 5)  # so that the biases converge as fast as the weights

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        linear = (flat.reshape(channels, -1) * scales).astype(np.float32)
        coarse = _logits(linear, tokens).reshape(channels, -1, grid, grid)
        taught, errors = _cross_entropy(enlarging @ coarse @ enlarging.T, shares)
        errors = (enlarging.T @ errors @ enlarging).reshape(channels, -1)
        untaught, other_errors = _cross_entropy(_logits(linear, others), guessed)
        slopes = errors @ tokens + other_errors @ others + 2 * l2 * linear[:, :-1]
        gradient = np.column_stack([slopes, errors.sum(axis=1) + other_errors.sum(axis=1)]) * scales
        return taught + untaught + l2 * float(np.sum(linear[:, :-1] ** 2)), gradient.ravel()

    first = np.zeros((channels, width + 1)) if start is None else start / scales
    best = minimize(loss_and_gradient, first.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": steps})
    return (best.x.reshape(channels, -1) * scales).astype(np.float32)


def _cross_entropy(logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss against weighted targets, with channels first, and its gradient."""
    logits = logits - logits.max(axis=0)
    totals, weights = (odds := np.exp(logits)).sum(axis=0), targets.sum(axis=0)
    return float(np.vdot(weights, np.log(totals)) - np.vdot(targets, logits)), odds * (
        weights / totals
    ) - targets
