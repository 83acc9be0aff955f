"""An encoded image, read only when it is needed."""

import contextlib
import dataclasses
import functools
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.data.images.jpeg_ends import JPEG_START, with_end_marker
from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.buckets import in_bucket
from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.hardware import CORES
from pdisco_jax.runtime.progress import with_progress
from pdisco_jax.runtime.threads import Budget

MAX_PIXELS = 500 * 10**6
THREADS = min(CORES, 16)  # that decode. Each may hold a whole photo
# Shared by the threads that predict, so that many cores do not each hold a large photo at once.
DECODED_PIXELS = Budget(75 * 10**6)
# malloc returns blocks of this size to the system. Pillow's default of 16 MB would stay with each thread.
Image.core.set_block_size(128 * 2**20)
# Pillow's own limit lies below a phone's 200 megapixels.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


@dataclasses.dataclass(frozen=True)
class ImageFile:
    """EXIF orientation is ignored, since annotations refer to the stored pixels."""

    origin: str
    read: Callable[[], bytes]

    @classmethod
    def at(cls, path: epath.Path) -> Self:
        return cls(str(path), path.read_bytes)

    def decode(self, at_least: int | None = None) -> Image.Image:
        """In RGB. A subclass may save time by giving a smaller image, whose sides are `at_least` this."""
        with self.open() as image:
            image.load()
            return image if image.mode == "RGB" else image.convert("RGB")

    def size(self) -> tuple[int, int]:
        """The width and height, which it then remembers."""
        if "known_size" not in vars(self):
            with self.open() as image:
                vars(self)["known_size"] = self._size_of(image)
        return vars(self)["known_size"]

    def _size_of(self, image: Image.Image) -> tuple[int, int]:
        return image.size

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.read()).hexdigest()

    @property
    def short_hash(self) -> str:
        """Enough of the digest to recognise the file."""
        return self.digest[:12]

    @contextlib.contextmanager
    def open(self) -> Iterator[Image.Image]:
        with self._naming_faults():
            yield self._opened(self.read())

    @contextlib.contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Image.DecompressionBombError as error:
            raise UserError(f"{self.origin} has over {MAX_PIXELS // 10**6} megapixels. Shrink it.") from error
        except Exception as error:  # Each decoder reports damage through its own types.
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            reason = getattr(error, "strerror", None) or reason
            raise UserError(f"Cannot read {self.origin} ({reason}). Restore it, or remove it.") from error

    def _opened(self, encoded: bytes) -> Image.Image:
        encoded = with_end_marker(encoded) if encoded.startswith(JPEG_START) else encoded
        check_size(*(image := Image.open(io.BytesIO(encoded))).size)
        return image


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError


def digests(files: Sequence[ImageFile]) -> list[str]:
    """Each file's `digest`, which it then remembers."""
    unread = [file for file in files if "digest" not in vars(file)]
    for file, digest in zip(unread, read_in_parallel(lambda x: x.digest.encode(), unread), strict=True):
        vars(file)["digest"] = digest.decode()
    return [file.digest for file in files]


def read_in_parallel(read: Callable[[ImageFile], bytes], files: Sequence[ImageFile]) -> list[bytes]:
    """Each file's result, all of one length. Threads, and hosts, share the reading."""
    if not files:
        return []
    rows = np.arange(len(files) + -len(files) % jax.process_count())
    with ThreadPoolExecutor(max(THREADS, 4)) as pool:
        own = pool.map(lambda n: read(files[n % len(files)]), hosts.own_share(rows))
        joined = b"".join(with_progress(own, "Reading", len(rows) // jax.process_count()))
    return [
        x.tobytes()
        for x in hosts.gather(np.frombuffer(joined, np.uint8)).reshape(len(rows), -1)[: len(files)]
    ]


def require_files(paths: Sequence[epath.Path], listed_in: epath.Path) -> None:
    if in_bucket(listed_in):  # gcsfs remembers a listing, which saves two requests for each file in it.
        for folder in {path.parent for path in paths}:
            with contextlib.suppress(FileNotFoundError):
                list(folder.iterdir())
    if missing := [path for path in paths if not path.exists()]:
        others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(f"{listed_in} names {missing[0]}, which is missing{others}. Unpack the data again.")
