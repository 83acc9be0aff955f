"""A reader for each public data set, and the drawn one that the demo uses."""
