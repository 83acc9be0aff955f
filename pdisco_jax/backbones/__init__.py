"""Networks that turn images into grids of tokens: one interface, and a file for each family."""
