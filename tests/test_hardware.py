import jax
import pytest

from pdisco_jax.runtime import devices, hardware
from pdisco_jax.runtime.errors import UserError
from tests.layouts import write


@pytest.mark.parametrize(
    ("files", "extra"),
    [
        ({}, None),
        ({"dev/nvidiactl": ""}, "cuda"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0063\n"}, "tpu"),
        ({"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0042\n"}, None),
    ],
    ids=["nothing", "GPU", "TPU", "Google's network card"],
)
def test_the_extra_follows_the_hardware(tmp_path, files, extra):
    for name, text in files.items():
        write(tmp_path / name, text)
    assert hardware.accelerator_extra(tmp_path) == extra


def test_the_cpu_is_used_beside_an_accelerator_only_on_purpose(monkeypatch):
    monkeypatch.setattr(hardware, "accelerator_extra", lambda: "cuda")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.make_mesh().size == 4
    jax.config.update("jax_platforms", "")
    try:
        with pytest.raises(UserError, match="has a CUDA device, but JAX sees only the CPU"):
            devices.make_mesh()
    finally:
        jax.config.update("jax_platforms", "cpu")
