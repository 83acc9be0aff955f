"""A linear classifier of patches, from a few photos' masks and many photos that have none.

Its channels are the parts, and then the background. An object's outline is the case of one part.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import log_softmax, softmax

from pdisco_jax.discovery import settings
from pdisco_jax.runtime import resampling

Rows = Float[np.ndarray, "rows width"]
RowLabels = Float[np.ndarray, "channels rows"]
SoftLabels = Float[np.ndarray, "channels views fine fine"]  # They sum to under 1 where pixels are unlabelled.
Linear = Float[np.ndarray, "channels width+1"]  # each channel's weights, and then its bias

_SIDES = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "L": "R", "l": "r"}
_OTHER_SIDE = _SIDES | {right: left for left, right in _SIDES.items()}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class LabelledSet(NamedTuple):
    """The photos that have masks. Their labels lie on a finer grid than their tokens."""

    tokens: Float[np.ndarray, "views grid grid width"]
    labels: SoftLabels


class PseudoLabels(NamedTuple):
    """What an earlier model predicts."""

    of_labelled: SoftLabels
    of_unlabelled: RowLabels


def fit_classifier(labelled: LabelledSet, unlabelled: Rows, earlier: PseudoLabels | None = None) -> Linear:
    """Fits a multinomial logistic regression to the masks, and to pseudo-labels for the unlabelled patches.

    Args:
      labelled: the photos with masks.
      unlabelled: tokens of other photos.
      earlier: an earlier model's predictions, which the masks correct. They stand, except on patches that
        resemble a correction. Without them, or if the masks correct nearly everything, the regression
        trains on its own pseudo-labels.
    """
    chosen, views = settings.TEACHING, len(labelled.tokens)
    mean, deviation = unlabelled.mean(axis=0), unlabelled.std(axis=0).mean()
    tokens, unlabelled = (labelled.tokens - mean) / deviation, (unlabelled - mean) / deviation
    l2 = chosen.l2 / views

    if earlier is None:
        class_weights = _rarity(labelled.labels)
        weighted = LabelledSet(tokens, labelled.labels * class_weights[:, None, None, None])
        linear = _regression(weighted, l2, chosen.steps)
        self_trains = True
    else:
        class_weights, labels = np.ones(len(labelled.labels), np.float32), labelled.labels
        overlap = np.minimum(earlier.of_labelled, labels).sum(axis=0)
        is_corrected = overlap < chosen.corrected_overlap * labels.sum(axis=0)
        corrected_patches = is_corrected[:, :: chosen.upsampling, :: chosen.upsampling]
        pseudo_labels = earlier.of_unlabelled * ~_resemble_corrections(unlabelled, tokens, corrected_patches)
        weight = max(chosen.pseudo_label_views / views, chosen.pseudo_label_weight)
        pseudo_labels *= weight * labels.sum() / max(pseudo_labels.sum(), 1)
        weighted = LabelledSet(tokens, labels * np.where(is_corrected, chosen.correction_weight, 1))
        slight_l2 = chosen.outline_l2_share * l2 if len(labels) == 2 else chosen.parts_l2
        linear = _regression(weighted, slight_l2, 2 * chosen.steps, (unlabelled, pseudo_labels))
        self_trains = is_corrected.sum() > chosen.mostly_corrected * labels[:-1].sum()

    if self_trains:
        logits = chosen.pseudo_label_sharpness * _logits(linear, unlabelled)
        pseudo_labels = softmax(logits, axis=0) * class_weights[:, None]
        pseudo_labels *= chosen.pseudo_label_weight * weighted.labels.sum() / pseudo_labels.sum()
        linear = _regression(weighted, l2, chosen.steps // 2, (unlabelled, pseudo_labels), start=linear)

    weights = linear[:, :-1] / deviation
    biases = linear[:, -1] - chosen.rarity_refund * np.log(class_weights)
    return np.column_stack([weights, biases - weights @ mean]).astype(np.float32)


def mirrored_parts(
    plain: LabelledSet, flipped: LabelledSet, names: Sequence[str]
) -> Int[np.ndarray, " channels"]:
    """What each channel becomes in a flipped photo, where a left wing is a right one.

    Names decide if they tell sides apart. Otherwise two parts trade places if each is taken for the other.
    """
    chosen, channels = settings.TEACHING, np.arange(len(names) + 1)
    twins = [_WORD.sub(lambda word: _OTHER_SIDE.get(word[0], word[0]), name) for name in names]
    by_name = np.array([names.index(x) if x in names else n for n, x in enumerate(twins)] + [len(names)])
    if (by_name != channels).any():
        return by_name

    mean, deviation = plain.tokens.mean(axis=(0, 1, 2)), plain.tokens.std()
    weighted = plain.labels * _rarity(plain.labels)[:, None, None, None]
    standardised = LabelledSet((plain.tokens - mean) / deviation, weighted)
    linear = _regression(standardised, chosen.l2 / len(plain.tokens), chosen.steps // 2)
    found = softmax(_logits(linear, (flipped.tokens - mean) / deviation), axis=0)
    drawn = flipped.labels[..., :: chosen.upsampling, :: chosen.upsampling].reshape(len(channels), -1)
    confusion = drawn @ found.T
    taken_for = np.append(confusion[:-1, :-1].argmax(axis=1), len(names))
    is_mutual = (taken_for[taken_for] == channels) & confusion.any(axis=1)
    return np.where(is_mutual, taken_for, channels)


def _rarity(labels: SoftLabels) -> Float[np.ndarray, " channels"]:
    return (labels.mean(axis=(1, 2, 3)) + 1e-3) ** -settings.TEACHING.rarity_power


def _resemble_corrections(
    unlabelled: Rows, tokens: np.ndarray, is_corrected: np.ndarray
) -> Bool[np.ndarray, " rows"]:
    """Whether each unlabelled row's nearest labelled token is a corrected one, and near."""
    stride = math.ceil(is_corrected.size / settings.TEACHING.compared_patches)
    compared = tokens.reshape(is_corrected.size, -1)[::stride]
    first, second = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (unlabelled, compared))
    cosines = first @ second.T
    is_near = cosines.max(axis=1) > settings.TEACHING.correction_cosine
    return is_corrected.ravel()[::stride][cosines.argmax(axis=1)] & is_near


def _logits(linear: Linear, tokens: np.ndarray) -> RowLabels:
    return linear[:, :-1] @ tokens.reshape(-1, tokens.shape[-1]).T + linear[:, -1:]


def _regression(
    labelled: LabelledSet,
    l2: float,
    steps: int,
    pseudo_labelled: tuple[Rows, RowLabels] | None = None,
    start: Linear | None = None,
) -> Linear:
    """Minimises the cross-entropy by L-BFGS. The labelled logits are enlarged, as a prediction's are."""
    from scipy.optimize import minimize

    channels, (_, grid, _, width) = len(labelled.labels), labelled.tokens.shape
    tokens = labelled.tokens.reshape(-1, width)
    enlarging = resampling.bilinear(grid, labelled.labels.shape[-1])
    unlabelled, pseudo_labels = pseudo_labelled or (tokens[:0], np.zeros((channels, 0)))
    total = labelled.labels.sum() + pseudo_labels.sum()
    labels = (labelled.labels / total).astype(np.float32)
    pseudo_labels = (pseudo_labels / total).astype(np.float32)
    scales = np.append(np.ones(width), 5)  # so that the biases converge as fast as the weights

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        linear = (flat.reshape(channels, -1) * scales).astype(np.float32)
        coarse = _logits(linear, tokens).reshape(channels, -1, grid, grid)
        mask_loss, fine_errors = _cross_entropy(enlarging @ coarse @ enlarging.T, labels)
        errors = (enlarging.T @ fine_errors @ enlarging).reshape(channels, -1)
        pseudo_loss, pseudo_errors = _cross_entropy(_logits(linear, unlabelled), pseudo_labels)
        by_weight = errors @ tokens + pseudo_errors @ unlabelled + 2 * l2 * linear[:, :-1]
        by_bias = errors.sum(axis=1) + pseudo_errors.sum(axis=1)
        loss = mask_loss + pseudo_loss + l2 * float(np.sum(linear[:, :-1] ** 2))
        return loss, (np.column_stack([by_weight, by_bias]) * scales).ravel()

    first = np.zeros((channels, width + 1)) if start is None else start / scales
    best = minimize(loss_and_gradient, first.ravel(), jac=True, method="L-BFGS-B", options={"maxiter": steps})
    return (best.x.reshape(channels, -1) * scales).astype(np.float32)


def _cross_entropy(logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss against weighted targets, with channels first, and its gradient by the logits."""
    logs = log_softmax(logits, axis=0)
    return -float(np.vdot(targets, logs)), np.exp(logs) * targets.sum(axis=0) - targets
