"""`evaluate` and `predict` in PyTorch at its best: compiled bfloat16, and a DataLoader with workers.

Like a fast-recipe model, it finds the object and looks again at its crop. It crops the resized photo, and
has no outline, measurements or checks for copies, all of which favours it. `compare_with_torch.py` runs it.
"""

import argparse
import csv
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional
from torch_peer import WIDTHS, Peer, in_bfloat16

PALETTE = np.random.default_rng(0).integers(256, size=27, dtype=np.uint8).tobytes()


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], size: int) -> None:
        self.paths, self.size = paths, size

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        image = Image.open(self.paths[index]).convert("RGB")
        return np.array(image.resize((self.size,) * 2, Image.Resampling.BILINEAR))


def crop_to_objects(pixels: Tensor, maps: Tensor) -> Tensor:
    weights, places = 1 - maps[..., -1], torch.linspace(-1, 1, maps.shape[1], device=maps.device)
    centres = torch.stack([weights.sum(axis) @ places for axis in (1, 2)], -1) / weights.sum((1, 2))[:, None]
    matrix = torch.cat(
        [0.7 * torch.eye(2, device=maps.device).expand(len(maps), 2, 2), centres[..., None]], -1
    )
    images = pixels.permute(0, 3, 1, 2).float()
    grid = functional.affine_grid(matrix, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False).permute(0, 2, 3, 1).byte().contiguous()


def write_pictures(path: Path, maps: Tensor, out: Path) -> None:
    photo = Image.open(path).convert("RGB")
    enlarged = functional.interpolate(maps.permute(2, 0, 1)[None], photo.size[::-1], mode="bilinear")[0]
    mask = Image.fromarray(enlarged.max(0).indices.byte().numpy())
    mask.putpalette(PALETTE)
    mask.save(out / f"{path.name}.png", compress_level=2)
    Image.blend(photo, mask.convert("RGB"), 0.5).save(out / path.name, quality=88)


@torch.inference_mode()
def run(args: argparse.Namespace) -> dict[str, float]:
    args.out.mkdir(exist_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(args.out / f"{args.job}_cache")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    paths, size = sorted(args.photos.glob("*/*.jpg")), 8 if device.type == "cpu" else 64
    model = in_bfloat16(Peer(args.image_size, WIDTHS[args.backbone], 12, 4, parts=8, classes=200).to(device))
    forward, cores = torch.compile(model, dynamic=False), len(os.sched_getaffinity(0))
    loader = torch.utils.data.DataLoader(
        Photos(paths, args.image_size), size, num_workers=max(cores - 2, 1), pin_memory=device.type == "cuda"
    )
    labels, writing = [], []
    with ThreadPoolExecutor(cores) as pool:
        for start, pixels in zip(range(0, len(paths), size), loader, strict=True):
            padded = pixels.to(device, non_blocking=True)[torch.arange(size) % len(pixels)]  # one program
            maps, logits = forward(crop_to_objects(padded, forward(padded)[0]))
            labels.append(logits.argmax(-1)[: len(pixels)])
            if args.job == "predict":
                pairs = zip(paths[start : start + size], maps.cpu(), strict=False)
                writing += [pool.submit(write_pictures, *pair, args.out) for pair in pairs]
        for future in writing:
            future.result()
    rows = list(zip(paths, torch.cat(labels).tolist(), strict=True))
    with (args.out / "predictions.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    return {"top1": 100 * float(np.mean([path.parent.name == str(label) for path, label in rows]))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("evaluate", "predict"))
    parser.add_argument("photos", type=Path, help="with a folder of JPEGs for each class")
    parser.add_argument("out", type=Path)
    parser.add_argument("--backbone", choices=WIDTHS, default="small")
    parser.add_argument("--image-size", type=int, default=224)
    print(json.dumps(run(parser.parse_args())))
