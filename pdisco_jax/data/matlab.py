"""Annotation files that MATLAB wrote."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from etils import epath

from pdisco_jax.errors import UserError


@contextlib.contextmanager
def variables_of(path: epath.Path) -> Iterator[dict[str, Any]]:
    """Take the values out inside the block, so that a missing or misshapen one is blamed on the file."""
    import scipy.io

    try:
        yield scipy.io.loadmat(io.BytesIO(path.read_bytes()))
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore the official file.") from None
    except Exception as error:  # SciPy reports a damaged file through many types.
        raise UserError(f"Cannot read {path} ({error}). Restore the official file.") from error
