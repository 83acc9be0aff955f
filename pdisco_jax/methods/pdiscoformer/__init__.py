"""PDiscoFormer (Aniraj, Dantas, Ienco and Marcos, ECCV 2024)."""
