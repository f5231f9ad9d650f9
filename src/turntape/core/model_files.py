"""Downloads model files from Hugging Face."""

import sys
from pathlib import Path

# A huge timeout, set to mean "no timeout", overflows the HTTP client's select() call.
_MAX_ETAG_TIMEOUT_S = 86_400


def download_model_file(repository: str, filename: str) -> Path:
    """Return the path of `filename` in the Hugging Face cache. A cached file needs no request.

    The hub's client raises the exceptions of whichever HTTP library it uses, so callers catch Exception.
    """
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_S)
    cached_path = try_to_load_from_cache(repository, filename)
    if isinstance(cached_path, str):
        return Path(cached_path)
    print(f"Downloading {repository}/{filename} (only once)", file=sys.stderr, flush=True)
    return Path(hf_hub_download(repository, filename))
