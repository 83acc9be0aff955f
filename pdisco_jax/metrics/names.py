"""Each score's key, title and meaning. All are in percent but the entropy, which is in nats."""

from typing import NamedTuple


class Score(NamedTuple):
    title: str
    meaning: str
    better: str = "higher"  # or "lower", or "" if neither is


SCORES = {
    "top1": Score("Top-1", "The share of photos that get their true class."),
    "top5": Score("Top-5", "The share whose true class is among the five likeliest."),
    "class_mean_top1": Score("Class-mean top-1", "Top-1 with every class counting the same, however small."),
    "concept_accuracy": Score("Concept accuracy", "How often an attribute is rightly seen or not seen."),
    "nmi": Score("NMI", "How much the found parts tell about the annotated ones. 0 is nothing."),
    "ari": Score("ARI", "How well found and annotated parts agree on what belongs together. 0 is chance."),
    "keypoint_error": Score(
        "Keypoint error",
        "How far from a keypoint the parts place it, as a share of the object's box.",
        "lower",
    ),
    "photo_iou": Score("Photo IoU", "The overlap of the found and the true object, in the average photo."),
    "photos_lost": Score(
        "Photos lost", "The share of photos in which that overlap is under a half.", "lower"
    ),
    "part_iou": Score(
        "Part IoU", "The overlap of the average true part with the found part that matches it."
    ),
    "foreground_iou": Score(
        "Foreground IoU", "The overlap of found and true objects, with all photos pooled."
    ),
    "background_iou": Score("Background IoU", "The overlap of found and true backgrounds, pooled likewise."),
    "consistency": Score("Consistency", "The share of parts that keep to one keypoint from photo to photo."),
    "stability": Score("Stability", "How often a part stays in place when slight noise is added."),
    "distinctiveness": Score("Distinctiveness", "How far the parts' strongest points keep apart."),
    "comprehensiveness": Score("Comprehensiveness", "How well the parts' strong regions cover the object."),
    "map_entropy": Score("Map entropy", "How undecided the model is between parts. 0 is fully decided.", ""),
}
TITLES = {key: score.title for key, score in SCORES.items()}
