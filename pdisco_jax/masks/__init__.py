"""From part maps to pixel masks. Predictions, reports and scores all get theirs here."""
