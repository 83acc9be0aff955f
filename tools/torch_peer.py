"""PDiscoFormer's training step in PyTorch on timm, written to be as fast as PyTorch allows.

It does the same arithmetic as ours, and none of the extra work in the authors' code: both views share
one backbone call, pooling is one product, Adam is fused, and no step waits for the host.
`compare_with_torch.py` runs it. It needs torch, timm and safetensors, and not this package.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch_prototypes
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

ORACLES = Path(__file__).parents[1] / "tests" / "fixtures"
WIDTHS = {"small": 384, "base": 768}


class Peer(VisionTransformer):
    """Its state dict is in the authors' layout. Maps are [images, rows, columns, parts + 1]."""

    def __init__(self, size: int, width: int, depth: int, mlp_ratio: int, parts: int, classes: int) -> None:
        shape = {"embed_dim": width, "depth": depth, "num_heads": width // 64, "mlp_ratio": mlp_ratio}
        super().__init__(size, 14, num_classes=0, init_values=1.0, reg_tokens=4, no_embed_class=True, **shape)
        self.requires_grad_(False)
        for token in (self.cls_token, self.reg_token, self.pos_embed):
            token.requires_grad_(True)
        self.fc_landmarks = nn.Conv2d(width, parts + 1, 1, bias=False)
        self.modulation = nn.LayerNorm([width, parts + 1])
        self.fc_class_landmarks = nn.Linear(width, classes, bias=False)
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]), persistent=False)
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]), persistent=False)
        self.bfloat16_products = False

    def normalise(self, pixels: Tensor) -> Tensor:
        return ((pixels / 255 - self.mean) / self.std).permute(0, 3, 1, 2)

    def parts(self, images: Tensor, noise: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        with torch.autocast(images.device.type, torch.bfloat16, self.bfloat16_products):
            tokens = self.forward_features(images)
        tokens = tokens[:, self.num_prefix_tokens :].float().unflatten(1, self.patch_embed.grid_size)
        prototypes = self.fc_landmarks.weight.flatten(1)
        maps = (2 * tokens @ prototypes.T - prototypes.square().sum(-1) + noise).softmax(-1)
        pooled = tokens.flatten(1, 2).mT @ maps.flatten(1, 2) / self.patch_embed.num_patches
        return maps, self.modulation(pooled).mT

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        maps, embeddings = self.parts(self.normalise(pixels))
        return maps, self.fc_class_landmarks(embeddings[:, :-1].mean(1))

    def loss(self, pixels: Tensor, labels: Tensor, draws: dict[str, Tensor]) -> Tensor:
        batch, size, groups = len(pixels), pixels.shape[1], len(draws["angle"])
        angle, shift, scale = (
            draws[name].float().repeat_interleave(batch // groups, 0)
            for name in ("angle", "translate", "scale")
        )
        images = self.normalise(pixels)
        views = torch.cat([images, _affine(images, angle, shift / size, scale, "bilinear")])
        both_maps, embeddings = self.parts(views, torch.cat([draws["gumbel"], draws["gumbel_warped"]]))
        (maps, warped), embeddings = both_maps.permute(0, 3, 1, 2).chunk(2), embeddings[:batch]

        back = _affine(warped, 0 * angle, -shift / size, torch.ones_like(scale), "nearest")
        back = _affine(back, -angle, 0 * shift, 1 / scale, "nearest")
        logits = self.fc_class_landmarks((embeddings[:, :-1] * draws["part_kept"][..., None] / 0.7).mean(1))
        unit = functional.normalize(embeddings, dim=-1)
        smooth = functional.avg_pool2d(maps, 3, stride=1)
        edge = torch.linspace(-1, 1, smooth.shape[-1], device=maps.device).square()
        terms = (
            functional.cross_entropy(logits, labels),
            (unit @ unit.mT - torch.eye(unit.shape[1], device=maps.device)).square().mean(),
            1 - functional.cosine_similarity(maps[:, :-1].flatten(2), back[:, :-1].flatten(2), -1).mean(),
            1 - smooth[:, :-1].unflatten(0, (groups, -1)).amax((1, 3, 4)).mean(),
            -2 * (smooth[:, -1] * (edge[:, None] + edge) / 2).amax((1, 2)).clamp(min=1e-30).log().mean(),
            -(maps * maps.clamp(min=1e-7).log()).sum(1).mean(),
            (maps.diff(dim=2).abs().sum() + maps.diff(dim=3).abs().sum()) / maps[:, 0].numel(),
        )
        return torch.stack(terms).sum()


def _affine(images: Tensor, angle: Tensor, shift: Tensor, scale: Tensor, mode: str) -> Tensor:
    """torchvision's `affine`, with a warp for each image and the shift as a share of the side."""
    cos, sin = angle.deg2rad().cos() / scale, angle.deg2rad().sin() / scale
    turn = torch.stack([cos, sin, -sin, cos], -1).view(-1, 2, 2)
    matrix = torch.cat([turn, -2 * turn @ shift[..., None]], -1)
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, mode, align_corners=False)


def draw(model: Peer, batch: int, group: int) -> dict[str, Tensor]:
    channels, groups = len(model.fc_landmarks.weight), batch // group
    with model.mean.device:
        noise = -torch.empty(2, batch, *model.patch_embed.grid_size, channels).exponential_().log()
        return {
            "gumbel": noise[0],
            "gumbel_warped": noise[1],
            "part_kept": torch.rand(batch, channels - 1) < 0.7,
            "angle": torch.empty(groups).uniform_(-90, 90),
            "translate": (
                torch.empty(groups, 2).uniform_(-0.11, 0.11) * model.patch_embed.img_size[0]
            ).round(),
            "scale": torch.empty(groups).uniform_(0.8, 1.4),
        }


def make_step(model: Peer, loss: Callable[..., Tensor], base_rate: float = 1e-6) -> Callable[..., Tensor]:
    groups = {
        1: [model.cls_token, model.reg_token, model.pos_embed],
        1e3: [model.fc_landmarks.weight],
        1e4: [*model.modulation.parameters(), model.fc_class_landmarks.weight],
    }
    adam = torch.optim.Adam(
        [{"params": x, "lr": base_rate * times} for times, x in groups.items()], fused=True
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def step(*inputs: object) -> Tensor:
        adam.zero_grad()
        total = loss(*inputs)
        total.backward()
        nn.utils.clip_grad_norm_(trained, 2.0)
        adam.step()
        return total.detach()

    return step


def check_against_the_authors() -> None:
    """The loss, every gradient and three Adam steps, against the values that the authors' code computed."""
    oracle = {name: torch.tensor(x) for name, x in np.load(ORACLES / "pdiscoformer_step.npz").items()}
    oracle = {name: x.float() if x.is_floating_point() else x for name, x in oracle.items()}
    model = Peer(size=98, width=64, depth=2, mlp_ratio=2, parts=3, classes=5)
    model.load_state_dict(load_file(ORACLES / "pdiscoformer_tiny.safetensors"))
    inputs = oracle["images"], oracle["labels"].long(), oracle
    model.loss(*inputs).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, oracle[f"grad/{name}"], rtol=0, atol=1e-4)
    step = make_step(model, model.loss, base_rate=1.414e-6)
    totals = torch.stack([step(*inputs) for _ in range(3)])
    torch.testing.assert_close(totals, oracle["total_by_step"], rtol=0, atol=2e-4)
    torch_prototypes.check_against_the_authors(ORACLES)


def in_bfloat16(model: nn.Module) -> nn.Module:
    """Unless the CPU would emulate it, which is slower than float32."""
    if not (torch.cuda.is_available() or torch.cpu._is_avx512_bf16_supported()):
        return model
    model.bfloat16_products = True
    for layer in model.blocks.modules():
        if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:  # it needs rounding only once
            layer.bfloat16()
    return model


def measure(args: argparse.Namespace) -> dict[str, object]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if args.case == "prototypes":
        model = torch_prototypes.PrototypePeer(
            args.image_size, WIDTHS[args.backbone], parts=5, classes=200
        ).to(device)
    else:
        model = Peer(args.image_size, WIDTHS[args.backbone], 12, 4, parts=8, classes=200).to(device)
    if tuned := args.mode == "compiled":
        in_bfloat16(model)
    shape = (args.batch_size, args.image_size, args.image_size, 3)
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=device)
    labels = torch.randint(200, shape[:1], device=device)
    function = model if args.case == "inference" else model.loss
    if tuned:
        function = torch.compile(function, mode=args.compile_mode if device.type == "cuda" else None)
    step = model.make_step(function) if args.case == "prototypes" else make_step(model, function)

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            if args.case == "train":
                step(pixels, labels, draw(model, args.batch_size, min(args.batch_size, 8)))
            elif args.case == "prototypes":
                step(pixels, labels)
            else:
                with torch.inference_mode():
                    function(pixels)
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first = seconds(1)
    # CUDA graphs are recorded on the second call.
    warm = min(seconds(1) for _ in range(3 if device.type == "cuda" else 1))
    calls = max(round(args.seconds / args.repeats / warm), 1)
    rates = [calls * args.batch_size / seconds(calls) for _ in range(args.repeats)]
    return {
        "images_per_second": statistics.median(rates),
        "slowest": min(rates),
        "fastest": max(rates),
        "compile_seconds": max(first - warm, 0),
        "peak_bytes": torch.cuda.max_memory_allocated() if device.type == "cuda" else None,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("check", "train", "prototypes", "inference"))
    parser.add_argument("--mode", choices=("eager", "compiled"), default="eager")
    parser.add_argument("--compile-mode", default="reduce-overhead", help="torch.compile's, on a GPU")
    parser.add_argument("--backbone", choices=WIDTHS, default="small")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(json.dumps(check_against_the_authors() if arguments.case == "check" else measure(arguments)))
