"""Public archives, fetched once into the cache."""

import dataclasses
import logging
import pathlib
import tarfile
import tempfile
from collections.abc import Iterator

import filelock

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import cache_dir, is_writable

log = logging.getLogger(__name__)

_RETRIES = 2


@dataclasses.dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None
    unpacks_to: str | None = None  # the archive's main folder

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


_CALTECH = "https://data.caltech.edu/records"
_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data/flowers/102"
_AUTHORS = "https://raw.githubusercontent.com/ananthu-aniraj/pdiscoformer"

OOD_SPLIT = Download(
    f"{_AUTHORS}/f039c15415f7246a0066f25f5b42844f1745cb71/data_sets/train_test_split_pimagenet_ood.txt",
    "sha256:d1da91f9bec2ab69c81a0fe87ed1520e59af47e603fe32a054cff15307c6ca51",
)
DOWNLOADS = {
    "cub": (
        Download(
            f"{_CALTECH}/65de6-vp158/files/CUB_200_2011.tgz",
            "md5:97eceeb196236b17998738112f37df78",
            unpacks_to="CUB_200_2011",
        ),
        Download(
            f"{_CALTECH}/w9d68-gec53/files/segmentations.tgz",
            "md5:4d47ba1228eae64f2fa547c47bc65255",
            unpacks_to="segmentations",
        ),
    ),
    "flowers": (
        Download(f"{_OXFORD}/102flowers.tgz", "md5:52808999861908f626f3c1f4e79d11fa", unpacks_to="jpg"),
        Download(f"{_OXFORD}/imagelabels.mat", "md5:e0620be6f572b9609742df49c70aed4d"),
        Download(f"{_OXFORD}/setid.mat", "md5:a5357ecc9cb78c4bef273ce3793fc85c"),
        Download(f"{_OXFORD}/102segmentations.tgz", None, unpacks_to="segmim"),  # has no known checksum
    ),
    "partimagenet_ood": (OOD_SPLIT,),  # its images must be fetched by hand
}


def fetch(name: str) -> pathlib.Path:
    """The cache's folder for this data set, after downloading whatever it lacks."""
    folder = cache_dir() / "data" / name

    def missing() -> Iterator[Download]:
        return (x for x in DOWNLOADS[name] if not (folder / (x.unpacks_to or x.file_name)).exists())

    if any(missing()):
        if not is_writable(folder):
            raise UserError(f"Cannot write in {folder}. Set PDISCO_CACHE to another folder, or give --data.")
        with filelock.FileLock(folder / ".lock"):  # A cluster starts many processes at once.
            for download in missing():
                file = _retrieve(download, folder)
                if download.unpacks_to:
                    _unpack(file, download.unpacks_to)
    return folder


def _retrieve(download: Download, folder: pathlib.Path) -> pathlib.Path:
    import pooch

    name = download.file_name
    log.info("Downloading %s to %s.", download.url, folder)
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        files = {"registry": {name: download.checksum}, "urls": {name: download.url}}
        source = pooch.create(folder, "", retry_if_failed=_RETRIES, **files)
        source.fetch(name, progressbar=True)
    except (OSError, ValueError) as error:  # the network, or the checksum
        reason = str(error).partition(". ")[0]
        raise UserError(f"Cannot download {download.url} ({reason}). Try again, or give --data.") from error
    return folder / name


def _unpack(archive: pathlib.Path, main_folder: str) -> None:
    """The main folder moves into place last, so it exists only when the archive is unpacked whole."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as draft:
        try:
            with tarfile.open(archive) as members:
                members.extractall(draft, filter="data")
        except (tarfile.TarError, EOFError) as error:
            archive.unlink()
            raise UserError(f"Cannot unpack {archive.name} ({error}). Run again to fetch it.") from error
        for entry in sorted(pathlib.Path(draft).iterdir(), key=lambda entry: entry.name == main_folder):
            entry.replace(archive.parent / entry.name)
    archive.unlink()
