"""Writes tests/fixtures/saved: tiny random backbones as timm, transformers and Lightning save them.

    python tools/make_backbone_oracles.py     # needs those three

`tokens.npz` gets what each library computes for them, and for two sets of real weights.
"""

import json
import shutil
import sys
from pathlib import Path

import lightning
import numpy as np
import timm
import torch
import transformers
from timm.models._hub import save_for_hf

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.helpers import DATA, waves

FOLDER = DATA / "saved"
SIDES = (64, 96)
SIZE = {"embed_dim": 32, "depth": 2, "num_heads": 2, "mlp_ratio": 1.0}
TIMM = {
    "timm_dinov3": ("vit_small_patch16_dinov3.lvd1689m", SIZE),
    "timm_dinov3_swiglu": ("vit_small_plus_patch16_dinov3_qkvb.lvd1689m", SIZE),
    "timm_dinov3_satellite": ("vit_large_patch16_dinov3.sat493m", SIZE),
    "timm_dino": ("vit_small_patch8_224.dino", SIZE | {"img_size": 64}),
    "timm_plain": ("vit_small_patch16_224.augreg_in21k_ft_in1k", SIZE | {"img_size": 64, "num_classes": 3}),
    "timm_convnext": (
        "convnext_tiny.fb_in1k",
        {"depths": (1, 1, 2, 1), "dims": (4, 8, 12, 16), "num_classes": 3},
    ),
}
HUGGING_SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def randomised(model):
    """LayerScale and biases start at values that would hide a fault."""
    with torch.no_grad():
        for x in model.parameters():
            x.copy_(torch.randn_like(x) * (0.5 if x.squeeze().ndim < 2 else x[0].numel() ** -0.5))
    return model.eval()


def transformers_models():
    sizes = HUGGING_SIZE | {"intermediate_size": 32}
    dinov3 = transformers.DINOv3ViTConfig(
        **sizes, num_register_tokens=4, use_gated_mlp=True, hidden_act="silu"
    )
    return {
        "transformers_dinov3": transformers.DINOv3ViTModel(dinov3),
        "transformers_plain": transformers.ViTForImageClassification(
            transformers.ViTConfig(**sizes, patch_size=8, image_size=64)
        ),
        "transformers_dinov2": transformers.Dinov2ForImageClassification(
            transformers.Dinov2Config(**HUGGING_SIZE, mlp_ratio=1, patch_size=8, image_size=64)
        ),
    }


def timm_tokens(model, images):
    x = model.forward_features(images)
    return x.permute(0, 2, 3, 1).flatten(0, 2) if x.ndim == 4 else x[0, model.num_prefix_tokens :]


def image(side):
    return torch.tensor(waves(side)).permute(0, 3, 1, 2)


def resizable(name):
    return {"dynamic_img_size": True} if name.startswith("vit") else {}


class Classifier(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.save_hyperparameters()
        name, sizes = TIMM["timm_convnext"]
        self.model = timm.create_model(name, **sizes, checkpoint_path=folder / "model.safetensors")

    def training_step(self, batch):
        return self.model(batch).sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0)


def main():
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    tokens = {}
    for key, (name, sizes) in TIMM.items():
        model = randomised(timm.create_model(name, **sizes, **resizable(name)))
        save_for_hf(model, FOLDER / key, model_args=sizes, safe_serialization=True)
        tokens |= {f"{key}/{side}": timm_tokens(model, image(side)) for side in SIDES}
        if key == "timm_dinov3_swiglu":
            tokens[f"{key}/{SIDES[0]}"].sin().sum().backward()
            tokens |= {f"gradient/{name}": x.grad for name, x in model.named_parameters()}
    for key, model in transformers_models().items():
        randomised(model).save_pretrained(FOLDER / key, max_shard_size="50KB")
        side = SIDES[0]
        patches = (side // model.config.patch_size) ** 2
        backbone = model.base_model if hasattr(model, "classifier") else model
        tokens[f"{key}/{side}"] = backbone(image(side)).last_hidden_state[0, -patches:]
    transformers.ViTImageProcessor().save_pretrained(FOLDER / "transformers_plain")
    for name in ("vit_small_patch16_224.dino", "convnext_tiny.fb_in22k_ft_in1k"):
        model = timm.create_model(name, pretrained=True, **resizable(name)).eval().double()
        # ConvNeXt's outputs reach hundreds, where float32's own rounding would use up the tolerance.
        tokens |= {f"{name}/{x}": timm_tokens(model, image(x).double())[::11].float() for x in (224, 320)}
    np.savez_compressed(FOLDER / "tokens.npz", **{key: x.detach().numpy() for key, x in tokens.items()})

    trainer = lightning.Trainer(max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(
        Classifier((FOLDER / "timm_convnext").relative_to(Path.cwd())), torch.utils.data.DataLoader(image(64))
    )
    trainer.save_checkpoint(FOLDER / "lightning.ckpt")
    versions = {x.__name__: x.__version__ for x in (torch, timm, transformers, lightning)}
    (FOLDER / "versions.json").write_text(json.dumps(versions) + "\n")


if __name__ == "__main__":
    main()
