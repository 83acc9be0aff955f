"""The floating-point operations that an image needs. Recomputing does not count."""

from pdisco_jax.backbones.vit import ViTSpec


def _matmuls_and_attention(spec: ViTSpec) -> tuple[int, int]:
    weights = spec.width * (4 * spec.width + spec.mlp_width * (3 if spec.swiglu else 2))
    return spec.depth * 2 * spec.tokens * weights, spec.depth * 4 * spec.tokens**2 * spec.width


def forward(spec: ViTSpec) -> int:
    return sum(_matmuls_and_attention(spec))


def training(spec: ViTSpec) -> int:
    """A step's two views. The backward pass through frozen weights repeats matmuls once, attention twice."""
    matmuls, attention = _matmuls_and_attention(spec)
    return 2 * (2 * matmuls + 3 * attention)


def fitting(spec: ViTSpec) -> int:
    """Part prototypes' second stage: one view, and a backward pass through the last block and its weights."""
    return forward(spec) + 2 * forward(spec) // spec.depth
