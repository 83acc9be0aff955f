"""Scores from maps, logits and annotations. Nothing here sees a model."""
