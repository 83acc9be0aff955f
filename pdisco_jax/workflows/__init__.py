"""Whole jobs, which the commands and the Python names both call."""
