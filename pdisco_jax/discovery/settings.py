"""Every threshold of what a run fits without gradients, each with its reason.

One setting serves all subjects. The feature cache keeps fitted probes under a `digest` of these, so after a
change they are fitted again.
"""

import dataclasses
import hashlib

from pdisco_jax.masks import crf, localizer


@dataclasses.dataclass(frozen=True)
class SamplingSettings:
    """How much of a training set is looked at, and how its linear fits are regularised."""

    probe_patches: int = 192 * 256  # many for each of a probe's weights, and few enough to run the CRF on
    fewest_probe_images: int = 64  # so that large grids still show enough different scenes
    clustered_images: int = 1024  # bounds the time and memory of clustering on a large set
    largest_grid: int = 20  # a finer one is thinned for clustering, since neighbouring patches are alike
    flipped_images: int = 64  # enough to estimate what a flip changes. Each costs a forward pass
    ridge_shrinkage: float = 0.3  # strong, since a probe's targets are noisy
    discriminant_shrinkage: float = 0.1  # weak, since it has to reproduce the clusters


@dataclasses.dataclass(frozen=True)
class ForegroundSettings:
    """Thresholds lie on a scale from the median patch of the background, 0, to that of the object, 1."""

    rough_rounds: int = 3  # of refitting the first guess to itself, which removes its speckle
    rough_threshold: float = 0.52  # just over a half, so that those rounds do not let it grow
    self_training_threshold: float = 0.7  # high, so that a perch or a flower drops out from round to round
    localizer_rounds: int = 5  # of self-training on whole photos
    localizer_threshold: float = 0.45  # low, since the box should hold the whole object
    refiner_rounds: int = 6  # of self-training on the objects' crops
    refiner_threshold: float = 0.55  # high, since patches beside an object resemble it
    thin_width: int = 7  # in the CRF's pixels. What is thinner than a patch would fade round by round
    thickened_width: int = 9  # so it is widened to over a patch


@dataclasses.dataclass(frozen=True)
class WarningSettings:
    """When a run says that its foreground is doubtful. They change no result."""

    most_covered: float = 0.9  # of all patches: beyond it, the background is probably in the foreground
    most_missed: float = 0.1  # of the photos, which may have no foreground
    most_on_borders: float = 0.9  # of the overall density. Photographers keep objects off the borders
    undecided_score: float = 0.15  # a patch whose score is nearer to 0 is undecided
    most_undecided: float = 0.5  # of the smaller of foreground and background


@dataclasses.dataclass(frozen=True)
class ClusteringSettings:
    """How the foreground's tokens are clustered into parts."""

    attention_power: float = 0.8  # weights each patch, so that telling regions get finer parts
    image_damping: float = 1.0  # of directions that tell images apart, or parts would be species
    mirror_damping: float = 2.0  # of directions that a flip changes, or parts would be left and right
    dimensions: int = 32  # that are kept. Later ones hold texture more than anatomy
    norm_power: float = 0.3  # tames the most striking patches, which would each claim a cluster
    points: int = 12_000  # about as many are annealed, which bounds the time
    first_temperature: float = 0.15  # in units of the points' variance: warm enough to forget the start
    last_temperature: float = 0.02  # cold enough for nearly hard clusters
    temperatures: int = 60  # steps between those, so that clusters split one at a time
    jitter: float = 0.003  # of the points' spread, added to the centres, which lets twins split
    sinkhorn_steps: int = 2  # push every image to have every part, so that none is one species' marking
    sinkhorn_power: float = 1.3  # over-relaxes those steps, since there are so few
    sinkhorn_smoothing: float = 0.1  # of an even share, so that an image may still lack a part
    metric_from: float = 2 / 3  # of the steps. From there, what varies within a part counts for less
    metric_shrinkage: float = 0.5  # keeps that metric half Euclidean
    restarts: int = 6  # the tightest is kept, on which seeds agree better than on a typical one
    group_cosine: float = 0.18  # between objects' mean tokens. Species lie above it, and birds and cars below
    smallest_group: float = 0.04  # of the images. A rarer kind of object joins the nearest
    fewest_group_images: int = 5  # likewise, for small sets
    fewest_group_parts: int = 3  # a kind of object gets parts of its own only if K leaves it so many
    sharpness: float = 0.5  # of the discriminant's logits, whose full strength would leave blocky borders


@dataclasses.dataclass(frozen=True)
class TeachingSettings:
    """How a few masks, and many photos that have none, train a linear classifier of patches."""

    upsampling: int = 2  # masks are fitted this much finer than the patches, so that thin parts survive
    unlabelled_images: int = 96  # that join in with pseudo-labels
    unlabelled_stride: int = 3  # among their patches, since neighbours are alike
    l2: float = 0.15  # the penalty for one view. It falls as views are added
    steps: int = 60  # of L-BFGS
    rarity_power: float = 0.5  # weights a part by its rarity, or small ones would be ignored
    rarity_refund: float = 0.4  # how much of that is taken out of the biases, or small parts would swell
    # With an earlier model's pseudo-labels:
    corrected_overlap: float = 0.4  # a place where that model agrees less with the mask is a correction
    correction_weight: float = 4.0  # so that a correction outweighs the pseudo-labels round it
    correction_cosine: float = 0.4  # patches this like a correction lose their pseudo-labels
    compared_patches: int = 8192  # bounds the time of that comparison
    pseudo_label_views: float = 6.0  # all pseudo-labels weigh as much as this many masks, at least
    outline_l2_share: float = 0.1  # of the usual penalty. An outline keeps some, since colour will mend it
    parts_l2: float = 0.15 / 500  # so many pseudo-labels need almost none
    mostly_corrected: float = 0.7  # of the taught area. Beyond it, the earlier model is not worth following
    least_agreement: float = 0.5  # with the masks. Under it, they define new parts and correct nothing
    # With the classifier's own pseudo-labels:
    pseudo_label_sharpness: float = 2.0  # so that self-training makes it surer
    pseudo_label_weight: float = 0.5  # against the masks, which are the only truth
    # Whether the localiser has to learn from the masks too, and whether the parts follow edges:
    least_held: float = 0.9  # of a taught object, that its box must hold
    least_filled: float = 0.3  # of that box, that the object must span
    edge_contrast: float = 1.5  # times as much change of colour across the parts' borders as within parts
    edge_reach: int = 3  # in the CRF's pixels, over which that change is measured, since drawing is inexact


@dataclasses.dataclass(frozen=True)
class CalibrationSettings:
    """The out-of-distribution thresholds, and the photos that a run suggests for labelling."""

    training_images: int = 512  # bounds the time, and leaves five above the quantile
    validation_images: int = 2048  # for the temperature
    references: int = 64  # mean tokens that a model keeps
    images_per_reference: int = 5  # so that each is a mean of several photos, and reveals none
    folds: int = 5  # distances are measured on held-out photos, as a new photo's will be
    quantile: float = 0.99  # so that a familiar photo is rarely flagged
    outlier_fence: float = 4.0  # interquartile ranges, which stray training photos cannot push a limit past
    lowest_fence: float = 2.0  # times the median, for sets whose photos are nearly alike
    margin: float = 1.6  # new photos come from other days and cameras, and stray further than held-out ones
    smallest_object: float = 0.005  # of the crop. A photo with less foreground has no object
    smallest_part: float = 0.001  # of the crop. A smaller part has no embedding
    suggestions: int = 24  # about an hour of drawing


SAMPLING = SamplingSettings()
FOREGROUND = ForegroundSettings()
WARNINGS = WarningSettings()
CLUSTERING = ClusteringSettings()
TEACHING = TeachingSettings()
CALIBRATION = CalibrationSettings()


def digest() -> str:
    """A hash of all that a fit may depend on, with the settings of the boxes and of the CRF."""
    settings = SAMPLING, FOREGROUND, CLUSTERING, TEACHING, localizer.BOXES, crf.CRF
    return hashlib.sha256(repr(settings).encode()).hexdigest()
