"""Foregrounds and parts found from features alone, with no labels and no I/O."""
