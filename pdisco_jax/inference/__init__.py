"""Forward passes without gradients: the feature cache, prediction and evaluation."""
