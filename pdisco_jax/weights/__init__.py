"""Models on disk: our folder, and PyTorch's layouts."""
