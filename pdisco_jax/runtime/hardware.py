"""Finds an accelerator without JAX, so that `make setup` can ask before anything is installed."""

from pathlib import Path

_NVIDIA_FILES = ("dev/nvidiactl", "dev/nvidia0", "usr/lib/wsl/lib/libcuda.so.1")
_GOOGLE_VENDOR = "0x1ae0"
# Google's network cards share the vendor, so the chips are told by their PCI device ids.
_TPU_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def accelerator_extra(root: Path = Path("/")) -> str | None:
    """The package extra that this machine's accelerator needs, if it has one."""
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        if vendor == _GOOGLE_VENDOR and model in _TPU_DEVICES:
            return "tpu"
    return "cuda" if any((root / name).exists() for name in _NVIDIA_FILES) else None


def cpu_has_bfloat16(root: Path = Path("/")) -> bool:
    """Whether Linux lists x86's instructions for it. On other CPUs it is no faster than float32."""
    info = root / "proc/cpuinfo"
    return info.exists() and "avx512_bf16" in info.read_text()


if __name__ == "__main__":
    print(accelerator_extra() or "")
