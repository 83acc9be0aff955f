"""Networks that turn images into grids of tokens."""
