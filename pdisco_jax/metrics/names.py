"""Each score's key and title. All are in percent but the entropy, which is in nats."""

TITLES = {
    "top1": "Top-1",
    "top5": "Top-5",
    "class_mean_top1": "Class-mean top-1",
    "concept_accuracy": "Concept accuracy",
    "nmi": "NMI",
    "ari": "ARI",
    "keypoint_error": "Keypoint error",
    "photo_iou": "Photo IoU",
    "photos_lost": "Photos lost",
    "part_iou": "Part IoU",
    "foreground_iou": "Foreground IoU",
    "background_iou": "Background IoU",
    "consistency": "Consistency",
    "stability": "Stability",
    "distinctiveness": "Distinctiveness",
    "comprehensiveness": "Comprehensiveness",
    "map_entropy": "Map entropy",
}
