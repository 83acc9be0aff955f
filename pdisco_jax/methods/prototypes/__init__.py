"""Non-parametric part prototypes (Zhu, Fan, Pagnucco and Song, CVPR 2025)."""
