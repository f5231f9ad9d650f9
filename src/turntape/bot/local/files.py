"""Downloads the local models, and caches their converted form beside the Hugging Face cache."""

import hashlib
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from huggingface_hub import cached_assets_path
from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError

from turntape.core.errors import TurntapeError
from turntape.core.model_files import download_model_file
from turntape.core.settings import find_project_directory

WEIGHTS_FILE = "model.safetensors"
_FORMAT_VERSION = "int8-v1"  # Change it with the conversion, so that older results are not used.


def find_user_path(name: str) -> Path | None:
    """Return `name` as a path if it exists, or None if it is a repository name."""
    path = find_project_directory() / Path(name).expanduser()
    return path if path.exists() else None


def download_file(repository: str, filename: str, setting_name: str) -> Path:
    """Return the cached path of `filename`. An error message names `setting_name` as the fix."""
    try:
        return download_model_file(repository, filename)
    except HFValidationError, RemoteEntryNotFoundError, RepositoryNotFoundError:
        raise TurntapeError(
            f"Found no {filename} in {repository}, on this machine or on Hugging Face. "
            f"Correct {setting_name}."
        ) from None
    except Exception as error:  # The hub's client raises the exceptions of whichever HTTP library it uses.
        cause = _get_first_line(error.__cause__ or error)
        raise TurntapeError(
            f"Could not download {repository} from Hugging Face ({cause}). Check the connection and the "
            "free disk space and start again, or give this stage a provider's key."
        ) from error


def get_converted_model_directory(
    name: str, setting_name: str, filenames: Sequence[str], convert: Callable[[dict[str, Path], Path], None]
) -> Path:
    """Return the directory of the model in CTranslate2's format, which is created atomically."""
    user_path = find_user_path(name)
    if user_path and (
        missing := [filename for filename in filenames if not (user_path / filename).is_file()]
    ):
        raise TurntapeError(
            f"{user_path} has no {missing[0]}. Set {setting_name} to a directory with {', '.join(filenames)}."
        )
    try:
        directory = cached_assets_path("turntape", "models", _FORMAT_VERSION) / _get_directory_name(
            name, user_path
        )
        if directory.is_dir():
            return directory
        with FileLock(directory.with_name(f"{directory.name}.lock")):
            if not directory.is_dir():
                sources = {
                    filename: user_path / filename
                    if user_path
                    else download_file(name, filename, setting_name)
                    for filename in filenames
                }
                print(f"Converting {name} (only once)", file=sys.stderr, flush=True)
                _build_atomically(directory, lambda partial_directory: convert(sources, partial_directory))
    except OSError as error:
        raise TurntapeError(
            f"Could not save {name} ({error}). Free some space, or set HF_HOME to a writable directory."
        ) from error
    except (KeyError, ValueError, SafetensorError) as error:
        raise TurntapeError(
            f"Cannot convert {name} ({error}). Choose another with {setting_name}."
        ) from error
    return directory


def _get_directory_name(name: str, user_path: Path | None) -> str:
    if user_path is None:
        return re.sub(r"[^\w.-]+", "--", name)
    version = f"{user_path.resolve()} {(user_path / WEIGHTS_FILE).stat().st_mtime_ns}"
    return f"{user_path.resolve().name}-{hashlib.sha256(version.encode()).hexdigest()[:12]}"


def _build_atomically(directory: Path, write_files: Callable[[Path], None]) -> None:
    partial_directory = directory.with_name(f"{directory.name}.partial")
    partial_directory.mkdir(exist_ok=True)  # A killed process may have left it.
    try:
        write_files(partial_directory)
        partial_directory.rename(directory)
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)


@contextmanager
def report_load_errors(path: Path) -> Iterator[None]:
    """Convert any exception from loading the model at `path` to a TurntapeError."""
    try:
        yield
    except Exception as error:  # Each runtime has errors of its own, and tokenizers raises plain Exception.
        raise TurntapeError(
            f"Cannot load the model at {path} ({_get_first_line(error)}). "
            "Replace or delete it, and start again."
        ) from error


def _get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
