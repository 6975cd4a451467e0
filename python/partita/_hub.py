"""Models by their names on the Hugging Face hub."""

import glob
import json
import re
from pathlib import Path

from partita._errors import Error

# The config, the tokenizer and its template: all that a saved folder takes along.
_SMALL_FILES = [
    "*.json",
    "*.jinja",
    "*.model",
    "*.model.*",
    "*.spm",
    "*.tiktoken",
    "*.txt",
    "*.codes",
]
# Any folder but additional_chat_templates, which a pattern can spare only by its first letters.
_OTHER_FOLDERS = ["[!a]*/*", "a[!d]*/*"]
_INDEX = "model.safetensors.index.json"
# Repositories often hold the same weights again, as consolidated.safetensors or in original/.
_WEIGHTS = "model.safetensors"


def is_hub_name(model: object) -> bool:
    """Whether it has the form OWNER/NAME, and cannot be meant as a path."""
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        return False
    return not Path(model).parent.exists()


def fetch(name: str, *, weights: bool = False, code: bool = False) -> Path:
    """Returns the model's folder in the hub's cache, which the hub's own variables govern."""
    wanted = _SMALL_FILES + [_WEIGHTS] * weights + ["*.py"] * code
    unwanted = _OTHER_FOLDERS if weights else [*_OTHER_FOLDERS, "*.index.json"]
    folder = _download(name, wanted, unwanted)
    if not weights or (folder / _WEIGHTS).exists():
        return folder
    if not (folder / _INDEX).exists():
        raise Error(
            f"{name} has no model.safetensors on the hub; load it in transformers, and name the "
            "folder that save_pretrained writes"
        )
    # A snapshot's folder is named for its revision.
    return _download(name, list(map(glob.escape, _shards(folder / _INDEX))), [], folder.name)


def _shards(index: Path) -> set[str]:
    try:
        return set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Error(f"{index}: it is not JSON with a weight_map") from None


def _download(
    name: str, wanted: list[str], unwanted: list[str], revision: str | None = None
) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
        )
    except errors.GatedRepoError:
        raise Error(
            f"{name} is gated: accept its terms on its page, and log in with `hf auth login`"
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Error(
            f"{name}: there is no such folder, and no such model on the hub. For a private one, "
            "log in with `hf auth login`"
        ) from None
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise Error(
            f"{name}: there is no such folder, and the hub did not give it: {error}"
        ) from None
    return Path(folder)
