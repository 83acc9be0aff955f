"""Users' own folders of photos, and their tables of classes."""
