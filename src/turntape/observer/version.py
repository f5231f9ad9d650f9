"""The check for a Pipecat that is too old. It does not import Pipecat, so it works beside any release."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from turntape.core.errors import TurntapeError

_PIPECAT = "pipecat-ai"


def get_min_pipecat_version() -> Version:
    """Return the lower bound that pyproject.toml declares."""
    requirements = map(Requirement, metadata.requires("turntape") or ())
    pipecat = next(item for item in requirements if item.name == _PIPECAT and item.marker is None)
    return next(Version(clause.version) for clause in pipecat.specifier if clause.operator == ">=")


def check_pipecat_version() -> None:
    """Raise `TurntapeError` if the installed Pipecat is older than turntape supports."""
    try:
        installed_version = Version(metadata.version(_PIPECAT))
        min_version = get_min_pipecat_version()
    except metadata.PackageNotFoundError:
        return  # A vendored or frozen copy has no metadata, and may well work.
    if installed_version < min_version:
        raise TurntapeError(
            f"turntape needs Pipecat {min_version} or later, but {installed_version} is installed. "
            f'Run: pip install --upgrade "{_PIPECAT}>={min_version}"'
        )
