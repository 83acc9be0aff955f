"""Finds an accelerator without JAX, so that `make setup` can ask before anything is installed."""

import os
import re
import shutil
import subprocess
from pathlib import Path

# A scheduler such as Slurm may grant only some of the machine's.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_NVIDIA_FILES = ("dev/nvidiactl", "dev/nvidia0", "usr/lib/wsl/lib/libcuda.so.1")
_GOOGLE_VENDOR = "0x1ae0"
# Google's other devices, by their PCI classes: disks, network cards, displays, bridges and peripherals.
_NO_TPU_CLASSES = ("0x01", "0x02", "0x03", "0x06", "0x08")
_CUDA_13_NEEDS = 580, 7.5  # a driver and a compute capability, from JAX's installation guide


def accelerator_extra(root: Path = Path("/")) -> str | None:
    """The package extra that this machine's accelerator needs, if it has one."""
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        if vendor == _GOOGLE_VENDOR and not kind.startswith(_NO_TPU_CLASSES):
            return "tpu"
    if not any((root / name).exists() for name in _NVIDIA_FILES):
        return None
    listing = _output_of("nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader")
    cards = re.findall(r"(?m)^(\d+)[\d.]*, (\d+\.\d)", listing)
    suits = [
        int(driver) >= _CUDA_13_NEEDS[0] and float(level) >= _CUDA_13_NEEDS[1] for driver, level in cards
    ]
    return "cuda13" if suits and all(suits) else "cuda12"


def extra_to_install(root: Path = Path("/")) -> str:
    """On a cluster's login node the GPUs are elsewhere, and CUDA 12 suits the most drivers and cards."""
    return accelerator_extra(root) or (
        "cuda12" if "gpu" in _output_of("sinfo", "--noheader", "--format=%G") else "cpu"
    )


def cpu_has_bfloat16(root: Path = Path("/")) -> bool:
    """Whether Linux lists x86's instructions for it. On other CPUs it is no faster than float32."""
    info = root / "proc/cpuinfo"
    return info.exists() and "avx512_bf16" in info.read_text()


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout if shutil.which(command[0]) else ""


if __name__ == "__main__":
    print(extra_to_install())
