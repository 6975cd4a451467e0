"""Models by their names on the Hugging Face hub."""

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
# Repositories often hold the same weights again, as consolidated.safetensors or in original/.
_WEIGHTS = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"]


def is_hub_name(model: object) -> bool:
    """Whether it has the form OWNER/NAME, and cannot be meant as a path."""
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model):
        return False
    return not Path(model).parent.exists()


def fetch(name: str, *, weights: bool = False, code: bool = False) -> Path:
    """Returns the model's folder in the hub's cache, which the hub's own variables govern."""
    from huggingface_hub import errors, snapshot_download

    wanted = _SMALL_FILES + _WEIGHTS * weights + ["*.py"] * code
    unwanted = ["*/*"] if weights else ["*/*", "*.index.json"]
    try:
        folder = Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted))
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
    if weights and not any(folder.glob("*.safetensors")):
        raise Error(
            f"{name} has no model.safetensors on the hub; load it in transformers, and name the "
            "folder that save_pretrained writes"
        )
    return folder
