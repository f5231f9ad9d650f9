"""Options and helpers shared by the commands that read stored calls."""

import inspect
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from sqlalchemy import URL

from turntape.analysis import Analysis, Filter, parse_time
from turntape.cli._format import print_status, track_progress
from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.store import Store
from turntape.store.database import DATABASE_FILE_NAME

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SessionArgument = Annotated[
    str, typer.Argument(help="A session id, a unique prefix or suffix of one, or 'last'.", show_default=False)
]
DatabaseOption = Annotated[
    Path | None,
    typer.Option(
        "--db",
        exists=True,
        help="Read this SQLite file, and the WAV files in its directory.",
        show_default=False,
    ),
]
LimitOption = Annotated[int, typer.Option("--limit", "-n", min=0, help="Maximum number of rows; 0 for all.")]


def _create_filter_option(flag: str, metavar: str, help_text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help_text, rich_help_panel="Filters", show_default=False)


_SINCE = _create_filter_option("--since", "TIME", "Earliest start: 7d, 90m, today or '2025-06-08 22:35'.")
_UNTIL = _create_filter_option("--until", "TIME", "Only calls that started before this time.")
_TAG = _create_filter_option("--tag", "TAG", "Only calls with this tag. Repeat to require several.")
_MODEL = _create_filter_option("--model", "NAME", "Only calls that used this LLM, STT or TTS model.")
_RELEASE = _create_filter_option("--release", "NAME", "Only calls with this TURNTAPE_RELEASE.")
_PROMPT = _create_filter_option(
    "--prompt", "HASH", "Only calls with this system prompt hash, or hash prefix."
)
_ENVIRONMENT = _create_filter_option("--environment", "NAME", "Only calls with this TURNTAPE_ENVIRONMENT.")
_CALLER = _create_filter_option("--caller", "ID", "Only this caller's calls.")
_SESSION = _create_filter_option("--session", "ID", "Only this call.")
_SEARCH = _create_filter_option("--search", "WORDS", "Only calls whose transcript has all of these words.")
_MARK = _create_filter_option("--mark", "good|bad", "Only calls in which a turn has this mark.")


def _resolve_filter_options(
    database_path: DatabaseOption = None,
    since: Annotated[str | None, _SINCE] = None,
    until: Annotated[str | None, _UNTIL] = None,
    tags: Annotated[list[str] | None, _TAG] = None,
    model: Annotated[str | None, _MODEL] = None,
    release: Annotated[str | None, _RELEASE] = None,
    prompt: Annotated[str | None, _PROMPT] = None,
    environment: Annotated[str | None, _ENVIRONMENT] = None,
    caller: Annotated[str | None, _CALLER] = None,
    session: Annotated[str | None, _SESSION] = None,
    search: Annotated[str | None, _SEARCH] = None,
    mark: Annotated[str | None, _MARK] = None,
) -> dict[str, object]:
    settings = Settings.load()
    analysis = open_analysis(settings, database_path)
    session_filter = Filter(
        since=parse_time(since) if since else None,
        until=parse_time(until) if until else None,
        tags=tuple(tags or ()),
        model=model,
        release=release,
        prompt=prompt,
        environment=environment,
        caller_id=caller,
        session_id=session and analysis.resolve(session),
        search=search,
        mark=mark and mark.lower(),
    )
    return {"settings": settings, "analysis": analysis, "session_filter": session_filter}


def add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--db` and the filter options to `command`.

    Its parameters named `settings`, `analysis` and `session_filter` are injected, and are not options.
    """
    filter_parameters = inspect.signature(_resolve_filter_options).parameters
    command_parameters = inspect.signature(command).parameters
    injected_names = {"settings", "analysis", "session_filter"} & command_parameters.keys()

    @wraps(command)
    def run_command(**options: Any) -> None:
        resolved = _resolve_filter_options(**{name: options.pop(name) for name in filter_parameters})
        command(**{name: resolved[name] for name in injected_names}, **options)

    parameters = [parameter for name, parameter in command_parameters.items() if name not in injected_names]
    parameters += filter_parameters.values()
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def open_store(settings: Settings, database_path: Path | None = None) -> Store:
    """Open the SQLite file, or data directory, at `database_path`; by default the configured store."""
    if database_path is None:
        return Store.from_settings(settings)
    if database_path.is_dir():
        database_path /= DATABASE_FILE_NAME
    database_path = database_path.resolve()
    if not database_path.is_file():
        raise TurntapeError(f"--db: {database_path} is not a file. Pass a SQLite file or its directory.")
    return Store(URL.create("sqlite", database=str(database_path)), database_path.parent)


def open_analysis(settings: Settings, database_path: Path | None = None) -> Analysis:
    return Analysis(open_store(settings, database_path), settings, track_progress)


def report_no_sessions(analysis: Analysis, session_filter: Filter) -> None:
    """Explain an empty result: either the filter matches nothing or the store is empty."""
    if session_filter != Filter() and analysis.sessions(limit=1).total:
        print_status("No sessions match these filters. `turntape sessions` lists them all.")
    else:
        print_status(
            f"No sessions in {analysis.store.location} yet. Run `python 003-bot-sqlite.py` and make a call."
        )


@contextmanager
def open_output_file(path: Path, store: Store) -> Iterator[IO[bytes]]:
    """Open `path` for an atomic write, with owner-only permissions. Refuses the files of `store`."""
    target = path.expanduser().resolve()
    is_session_file = target.parent == store.data_dir.resolve() and target.match("conversation-*")
    if is_session_file or str(target).startswith(store.location):
        raise TurntapeError(f"--out: {path} is one of the store's own files. Choose another path.")
    try:
        if path.exists() and not path.is_file():  # A pipe or a device.
            with path.open("wb") as device:
                yield device
            return
        descriptor, temporary_path = tempfile.mkstemp(dir=target.parent, prefix=".turntape-")
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
            Path(temporary_path).replace(target)
        finally:
            Path(temporary_path).unlink(missing_ok=True)
    except OSError as error:
        if isinstance(error, TurntapeError):
            raise
        raise TurntapeError(f"Cannot write {path} ({error.strerror}).") from None
