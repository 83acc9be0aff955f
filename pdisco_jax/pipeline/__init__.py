"""The one route from a photo to its objects and their parts. docs/development.md has a diagram."""
