import os
import re
import signal
import uuid
from pathlib import Path

import psycopg
import pytest
from hypothesis import settings
from support.analysis import CommandRunner
from support.servers import Seaweed, build_s3_env, find_weed

from turntape.analysis import Analysis
from turntape.core.settings import Settings
from turntape.store import Store
from turntape.store.bucket import get_configured_bucket
from turntape.testing import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A background job ignores Ctrl-C, and the programs that tests start and interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).parent.parent
SETTING_NAME_PATTERN = re.compile(
    r"(TURNTAPE|OPENAI|ANTHROPIC|DEEPGRAM|CARTESIA|LANGFUSE|OTEL|PIPECAT|COVAL|DD|FREEPLAY|WANDB|PHOENIX"
    r"|TWILIO|DAILY|AWS)_|ENABLE_TRACING"
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Runs each test in an empty project directory, with none of the developer's keys or settings."""
    for name in filter(SETTING_NAME_PATTERN.match, list(os.environ)):
        monkeypatch.delenv(name)
    (tmp_path / ".env").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def repo():
    return ROOT


@pytest.fixture(scope="session")
def needs():
    """`needs(dependency, reason)` returns `dependency`. If that is falsy the test skips, or fails in CI."""

    def require_dependency(dependency, reason):
        if not dependency:
            if os.environ.get("CI"):
                pytest.fail(reason)
            pytest.skip(reason)
        return dependency

    return require_dependency


@pytest.fixture(scope="session")
def shared_data():
    directory = ROOT.parent / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the recorded speech and provider streams in ../shared/data are absent")
    return directory


@pytest.fixture
def postgres_url(needs):
    """An empty database on the server that TEST_POSTGRES_URL names."""
    server = needs(os.environ.get("TEST_POSTGRES_URL"), "set TEST_POSTGRES_URL to test on PostgreSQL")
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield f"{server.rpartition('/')[0]}/{name}"
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture
def store():
    """The project's SQLite store, which the commands and bots that the test starts also use."""
    project_store = Store.open()
    yield project_store
    project_store.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def any_store(request, monkeypatch):
    """The `store` fixture, once on each database."""
    if request.param == "postgresql":
        monkeypatch.setenv("TURNTAPE_DATABASE_URL", request.getfixturevalue("postgres_url"))
    return request.getfixturevalue("store")


@pytest.fixture
def shell(capsys, monkeypatch):
    return CommandRunner(capsys, monkeypatch)


@pytest.fixture
def setenv(monkeypatch):
    """`setenv(mapping, NAME=value)` sets environment variables until the end of the test."""

    def set_variables(variables=(), **keyword_variables):
        for name, value in dict(variables, **keyword_variables).items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.fixture(scope="session")
def s3_url(needs):
    if url := os.environ.get("TEST_S3_URL"):
        yield url
        return
    needs(find_weed(), "put SeaweedFS's weed on the PATH, or in TEST_WEED, to test S3")
    with Seaweed() as server:
        yield server.url


@pytest.fixture
def bucket(s3_url, setenv):
    setenv(build_s3_env(s3_url, uuid.uuid4().hex))
    return get_configured_bucket(Settings.load())


@pytest.fixture
def rig():
    """The loopback providers. To configure them for a module, override this as `def rig(rig)`."""
    with Rig() as providers:
        yield providers


@pytest.fixture
async def simulated_clock(monkeypatch):
    """Runs an async test on a simulated clock. Request it with `usefixtures`, so that it precedes `rig`."""
    from support.simulated_clock import simulate_clock  # Imports Pipecat, which most tests do not need.

    async with simulate_clock(monkeypatch) as clock:
        yield clock


@pytest.fixture
def analysis(store):
    return Analysis(store)
