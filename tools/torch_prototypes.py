"""The part prototypes' training step in PyTorch on timm, as `torch_peer.py` measures it.

Like ours, it has fixed shapes and never waits for the host, where the authors' code loops over classes.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional


class PrototypePeer(VisionTransformer):
    def __init__(self, size: int, width: int, parts: int, classes: int) -> None:
        shape = {"embed_dim": width, "depth": 13, "num_heads": width // 64}
        super().__init__(size, 14, num_classes=0, init_values=1.0, reg_tokens=4, no_embed_class=True, **shape)
        self.requires_grad_(False).blocks[-1].requires_grad_(True)
        self.register_buffer("prototypes", 0.02 * torch.randn(classes + 1, parts, width))
        self.weights = nn.Parameter(torch.zeros(classes, parts))
        self.register_buffer(
            "border", functional.pad(torch.zeros(size // 14 - 2, size // 14 - 2), (1,) * 4, value=1)
        )
        self.bfloat16_products = False

    def loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, self.bfloat16_products):
            stream = self._pos_embed(self.patch_embed((pixels.permute(0, 3, 1, 2) - 115.0) / 58))
            for block in self.blocks[:-1]:
                stream = block(stream)
            last = self.blocks[-1](stream)
        tokens, frozen = (self.norm(x[:, self.num_prefix_tokens :].float()) for x in (last, stream))
        classification, contrast = losses(
            tokens, self.foreground(frozen), labels, self.prototypes, self.weights
        )
        return classification + 0.8 * contrast

    def foreground(self, frozen: Tensor) -> Tensor:
        rows = functional.normalize(frozen, dim=-1).flatten(0, 1)
        rows = rows - rows.mean(0)
        power = rows.T @ rows
        for _ in range(7):
            power = power / power.diagonal().sum()
            power = power @ power
        scores = (rows @ power[0]).view(len(frozen), -1)
        high = (scores > (scores.min() + scores.max()) / 2).float()
        return high.bool() != ((high * self.border.flatten()).mean() / self.border.mean() > high.mean())

    def make_step(self, loss: Callable[..., Tensor]) -> Callable[..., None]:
        groups = [
            {"params": self.blocks[-1].parameters(), "lr": 1e-4},
            {"params": [self.weights], "lr": 1e-6},
        ]
        adam = torch.optim.Adam(groups, fused=True)

        def step(*inputs: Tensor) -> None:
            adam.zero_grad()
            loss(*inputs).backward()
            adam.step()

        return step


def losses(
    tokens: Tensor, foreground: Tensor, labels: Tensor, prototypes: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    classes, parts = weights.shape
    similarities = torch.einsum(
        "bnd,ckd->bnck", *(functional.normalize(x, dim=-1) for x in (tokens, prototypes))
    )
    logits = (similarities.amax(1)[:, :-1] * parts * weights.softmax(-1)).sum(-1) / 0.2
    own, patches = torch.where(foreground, labels[:, None], classes).flatten(), similarities.flatten(0, 1)
    plan = (patches.detach()[torch.arange(len(own), device=own.device), own] / 0.05).exp()
    for _ in range(3):
        plan = plan / plan.new_zeros(classes + 1, parts).index_add(0, own, plan)[own]
        plan = plan / plan.sum(-1, keepdim=True)
    each = functional.cross_entropy(patches.flatten(1) / 0.1, own * parts + plan.argmax(-1), reduction="none")
    counts = torch.where(own < classes, 1, 0.1)
    return functional.cross_entropy(logits, labels), (each * counts).sum() / counts.sum()


def check_against_the_authors(oracles: Path) -> None:
    oracle = {name: torch.tensor(x) for name, x in np.load(oracles / "prototypes_step.npz").items()}
    tokens = oracle["tokens"].requires_grad_()
    terms = losses(
        tokens, *(oracle[name] for name in ("foreground", "labels", "prototypes", "class_weights"))
    )
    (terms[0] + 0.8 * terms[1]).backward()
    expected = [oracle[name] for name in ("loss/classification", "loss/contrast", "grad/tokens")]
    torch.testing.assert_close([*terms, tokens.grad], expected, rtol=0, atol=1e-5)
