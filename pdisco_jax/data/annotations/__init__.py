"""Masks that users give, to score against or to learn from."""
