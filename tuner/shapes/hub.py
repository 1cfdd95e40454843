"""A model's config from the Hugging Face Hub. Its weights are never fetched."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

from tuner.errors import TuneError
from tuner.settings import is_offline
from tuner.shapes.config import CONFIG_FILE, QUANTISATION_FILE, Config, read_config

_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".json", ".csv", ".tsv", ".log", ".txt", ".out", ".err", ".gz", ".yaml", ".yml")


def is_model_id(name: str) -> bool:
    """`owner/model`. What could be a mistyped path is never sent to the Hub."""
    is_path = name.lower().endswith(_FILE_ENDINGS) or not _ID.fullmatch(name)
    return not (is_path or Path(name).parent.exists())


def fetch_config(model_id: str) -> Config:
    """Through the Hub's own cache, which is all that `--offline` allows."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def fetch(name: str) -> Path:
        # The client calls the Hub even when it is told to use local files only.
        found = (try_to_load_from_cache if is_offline() else hf_hub_download)(model_id, name)
        if not isinstance(found, str):
            raise errors.LocalEntryNotFoundError(name)
        return Path(found)

    try:
        path = fetch(CONFIG_FILE)
        with contextlib.suppress(errors.EntryNotFoundError):
            fetch(QUANTISATION_FILE)  # it lands beside the config
    except (OSError, ValueError) as error:
        if is_offline():
            cause = "it is not in the cache, and --offline forbids fetching it"
        elif isinstance(error, errors.GatedRepoError):
            cause = "it is gated; accept its terms on the Hub, and set HF_TOKEN"
        else:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise TuneError(
            f"{model_id} is no file, and Hugging Face gave no config for it: {cause}; "
            f"check the name, or give the path of its {CONFIG_FILE}"
        ) from None
    return replace(read_config(path), place=model_id)
