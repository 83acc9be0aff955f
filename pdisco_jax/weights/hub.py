"""Fetches a model from Hugging Face."""

import contextlib
import re
from collections.abc import Sequence

from etils import epath

from pdisco_jax.runtime.errors import UserError
from pdisco_jax.runtime.files import read_json
from pdisco_jax.weights.settings import CONFIG_FILE, PREPROCESSOR_FILE

ID = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")  # with an optional revision

_LONGEST_TIMEOUT = 24 * 3600  # seconds


def download(source: str, names: Sequence[str]) -> epath.Path:
    """The first of these files that the repository has, with its shards and its config beside it."""
    import huggingface_hub
    from huggingface_hub import constants
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # Users ask for no timeout with a huge one, which overflows in the hub's HTTP client.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    repository, _, revision = source.partition("@")

    def fetch(name: str) -> epath.Path | None:
        # A copy in the hub's cache is used as it is: it needs no network, and never changes under a run.
        if (
            cached := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision or None)
        ) is not None:
            return epath.Path(cached) if isinstance(cached, str) else None
        with contextlib.suppress(RemoteEntryNotFoundError):
            return epath.Path(huggingface_hub.hf_hub_download(repository, name, revision=revision or None))
        return None

    try:
        file = next(filter(None, map(fetch, names)), None)
        if file and file.suffix == ".json":
            list(map(fetch, set(read_json(file)["weight_map"].values())))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise UserError(
            f"{source} is no file or folder here, and could not be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name and the network."
        ) from error
    if not file:
        raise UserError(f"{source} on Hugging Face has none of {', '.join(names)}.")
    with contextlib.suppress(Exception):  # Offline, a backbone that needs these says so.
        if (config := fetch(CONFIG_FILE)) and "model_type" in read_json(config):
            fetch(PREPROCESSOR_FILE)
    return file
