"""Learns the foreground, or the parts, from a few photos' masks and many photos that have none."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

Tokens = Float[np.ndarray, "rows width"]
Shares = Float[np.ndarray, "rows channels"]  # of each patch: the parts', then the background's
Linear = Float[np.ndarray, "channels width+1"]  # each channel's weights, then its bias

_L2 = 0.15  # for one view. It falls as views are added
_BALANCE = 0.5  # the power of its rarity that weights a part
_UNBALANCE = 0.4  # how much of that is then taken out of the biases, or small parts would swell
_GUESSED_VIEWS = 6  # that all the photos with no mask weigh as much as, at least
_CORRECTED = 6.0  # the weight of a patch that the model had wrong
_STEPS = 60


class Lessons(NamedTuple):
    """The patches of the photos that have masks."""

    tokens: Tokens
    shares: Shares  # They sum to under 1 where pixels are unlabelled.
    views: int


class Guesses(NamedTuple):
    """What a model makes of the patches before it is taught."""

    of_lessons: Shares
    of_others: Shares


def fit(lessons: Lessons, others: Tokens, guesses: Guesses | None = None) -> Linear:
    """A multinomial logistic regression on the lessons, and on guesses for the other photos' patches.

    An earlier model's guesses count for as much as the lessons bear them out. Where there are none, or they
    are mostly wrong, the regression trains on its own.
    """
    mean, deviation = others.mean(axis=0), others.std(axis=0).mean()
    tokens = (np.concatenate([lessons.tokens, others]) - mean) / deviation
    known, unknown = np.split(tokens, [len(lessons.tokens)])
    balance = (lessons.shares.mean(axis=0) + 1e-3) ** -_BALANCE if lessons.shares.shape[1] > 2 else 1
    targets, l2, trust = lessons.shares * balance, _L2 / lessons.views, np.zeros(1)
    share = max(_GUESSED_VIEWS / lessons.views, 0.5) * targets.sum()
    if guesses:
        agreed = np.minimum(guesses.of_lessons, lessons.shares)
        labelled = guesses.of_lessons * lessons.shares.sum(axis=1, keepdims=True)
        trust = ((agreed.sum(axis=0) + 0.1) / (labelled.sum(axis=0) + 0.1)) ** 4
        is_corrected = agreed.sum(axis=1) < 0.3 * lessons.shares.sum(axis=1)
        guessed = guesses.of_others * np.minimum(balance, 10)
        targets = targets * np.where(is_corrected, _CORRECTED, 1)[:, None]
        linear = _regression(
            tokens, np.concatenate([targets, guessed * trust * share / guessed.sum()]), l2 / 3
        )
    else:
        linear = _regression(known, targets, l2)
    if trust.mean() < 0.3:
        guessed = softmax(2 * logits_of(linear, unknown), axis=1) * balance
        both = np.concatenate([targets, guessed * 0.5 * targets.sum() / guessed.sum()])
        linear = _regression(tokens, both, l2, linear, _STEPS // 2)
    linear[:, -1] -= _UNBALANCE * np.log(balance)
    weights = linear[:, :-1] / deviation
    return np.column_stack([weights, linear[:, -1] - weights @ mean]).astype(np.float32)


def logits_of(linear: Linear, tokens: np.ndarray) -> np.ndarray:
    return tokens @ linear[:, :-1].T + linear[:, -1]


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
    linear = _regression(
        plain.tokens / plain.tokens.std(), plain.shares, _L2 / plain.views, steps=_STEPS // 2
    )
    found = softmax(logits_of(linear, flipped.tokens / plain.tokens.std()), axis=1)
    taken_for = np.append((flipped.shares.T @ found)[:-1, :-1].argmax(axis=1), len(names))
    return np.where((taken_for[taken_for] == places) & (plain.shares.sum(axis=0) > 0), taken_for, places)


def _other_side(name: str) -> str:
    sides = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "L": "R", "l": "r"}
    sides |= {right: left for left, right in sides.items()}
    return re.sub(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", lambda word: sides.get(word[0], word[0]), name)


def _regression(
    tokens: Tokens, targets: Shares, l2: float, start: Linear | None = None, steps: int = _STEPS
) -> Linear:
    from scipy.optimize import minimize

    targets = np.ascontiguousarray(targets.T / targets.sum(), np.float32)
    weights, shape = targets.sum(axis=0), (len(targets), tokens.shape[1] + 1)
    scales = np.append(np.ones(tokens.shape[1]), 5)  # so that the biases converge as fast as the weights

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, biases = np.split((flat.reshape(shape) * scales).astype(np.float32), [-1], axis=1)
        logits = slopes @ tokens.T + biases
        logits -= logits.max(axis=0)
        totals = (odds := np.exp(logits)).sum(axis=0)
        errors = odds * (weights / totals) - targets
        loss = weights @ np.log(totals) - np.vdot(targets, logits) + l2 * np.sum(slopes**2)
        return float(loss), (
            np.column_stack([errors @ tokens + 2 * l2 * slopes, errors.sum(axis=1)]) * scales
        ).ravel()

    first = np.zeros(shape) if start is None else start / scales
    best = minimize(loss_and_gradient, first.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": steps})
    return (best.x.reshape(shape) * scales).astype(np.float32)
