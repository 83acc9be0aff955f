"""An encoded image, read only when it is needed."""

import contextlib
import dataclasses
import hashlib
import io
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import numpy as np
from etils import epath
from PIL import Image

from pdisco_jax.runtime import hosts
from pdisco_jax.runtime.buckets import in_bucket
from pdisco_jax.runtime.errors import UserError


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
        with self.open() as image:
            return image.size

    @property
    def digest(self) -> str:
        # On Python 3.11, functools.cached_property would make threads take turns over all files.
        if "digest" not in vars(self):
            vars(self)["digest"] = hashlib.sha256(self.read()).hexdigest()
        return vars(self)["digest"]

    @property
    def short_hash(self) -> str:
        """Enough of the digest to recognise the file."""
        return self.digest[:12]

    @contextlib.contextmanager
    def open(self) -> Iterator[Image.Image]:
        encoded = io.BytesIO(self.read())
        try:
            yield Image.open(encoded)
        except UserError:
            raise
        except Exception as error:  # Each of Pillow's decoders reports damage through its own types.
            reason = "not an image" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UserError(f"Cannot read {self.origin} ({reason}). Restore it, or remove it.") from error


def digests(files: Sequence[ImageFile]) -> list[str]:
    """Each file's `digest`, which it then remembers. Threads, and hosts, share the reading."""
    if unread := [file for file in files if "digest" not in vars(file)]:
        rows = np.arange(len(unread) + -len(unread) % jax.process_count())
        with ThreadPoolExecutor() as pool:
            own = b"".join(pool.map(lambda n: unread[n % len(unread)].digest.encode(), hosts.own_share(rows)))
        every = hosts.gather(np.frombuffer(own, np.uint8)).reshape(len(rows), -1)
        for file, digest in zip(unread, every, strict=False):
            vars(file)["digest"] = digest.tobytes().decode()
    return [file.digest for file in files]


def require_files(paths: Sequence[epath.Path], listed_in: epath.Path) -> None:
    if in_bucket(listed_in):  # gcsfs remembers a listing, which saves two requests for each file in it.
        for folder in {path.parent for path in paths}:
            with contextlib.suppress(FileNotFoundError):
                list(folder.iterdir())
    if missing := [path for path in paths if not path.exists()]:
        others = f", as are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(f"{listed_in} names {missing[0]}, which is missing{others}. Unpack the data again.")
