"""A whole evaluation: from a stored model and a data folder to scores."""

from typing import Any

from pdisco_jax import devices
from pdisco_jax.backbones.compute import choose_compute
from pdisco_jax.config import check_setting
from pdisco_jax.data.sources import divide, open_dataset
from pdisco_jax.files import as_path
from pdisco_jax.training import run_folder
from pdisco_jax.training.evaluation import Evaluator
from pdisco_jax.weights.loading import load_model


def evaluate(
    source: str,
    data: str,
    *,
    split: str = "test",
    protocol: str = "default",
    seed: int = 0,
    enlargement: int | None = None,
    batch_size: int | None = None,
    num_devices: int = 0,
    precision: str = "auto",
    attention: str = "auto",
) -> dict[str, Any]:
    """Scores a run, a model folder, a PyTorch checkpoint or a Hugging Face id."""
    check_setting("seed", seed)
    check_setting("model.enlargement", enlargement or 1)
    mesh, dataset, model = devices.make_mesh(num_devices), open_dataset(data), load_model(source)
    if run := run_folder.settings_behind(as_path(source)):  # so that held-out images stay out of `train`
        dataset = divide(dataset, run["data.train_on_validation"], run["data.validation_fraction"])
    dataset.split(split)
    dataset = dataset.with_classes(model.class_names or model.names_for(dataset.class_names))

    devices.keep_compiled_programs()
    spec = model.backbone
    network = model.network(choose_compute(precision, attention, tokens=spec.tokens, heads=spec.heads))
    if enlargement:
        network = network.with_enlargement(enlargement)
    evaluator = Evaluator(network, model.normalisation, mesh, batch_size, protocol=protocol, seed=seed)
    return evaluator.evaluate(devices.place(network.cast_for_products(model.params), mesh), dataset, split)
