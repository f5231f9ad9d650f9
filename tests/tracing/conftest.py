import pytest
from support.backends import CovalServer, LangfuseServer, ScriptedReceiver


@pytest.fixture
def configure(monkeypatch):
    def set_variables(variables=(), **overrides):
        for name, value in {**dict(variables), **overrides}.items():
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.fixture
def langfuse_server(configure):
    with LangfuseServer() as server:
        configure(server.langfuse_env)
        yield server


@pytest.fixture
def coval(configure):
    with CovalServer() as server:
        configure(server.coval_env)
        yield server


@pytest.fixture
def receiver():
    with ScriptedReceiver() as server:
        yield server


@pytest.fixture
def backend_variables(receiver):
    """By back end name, the variables that direct it to `receiver`."""
    url = receiver.url
    return {
        "datadog": {"DD_API_KEY": "datadog-key-0123", "TURNTAPE_DATADOG_URL": f"{url}/datadog"},
        "freeplay": {
            "FREEPLAY_API_KEY": "freeplay-key-0123",
            "FREEPLAY_PROJECT_ID": "project-1",
            "FREEPLAY_API_URL": f"{url}/freeplay/api",
        },
        "weave": {
            "WANDB_API_KEY": "weave-key-0123",
            "WANDB_ENTITY": "team",
            "WANDB_BASE_URL": f"{url}/weave",
        },
        "phoenix": {"PHOENIX_API_KEY": "phoenix-key-0123", "PHOENIX_COLLECTOR_ENDPOINT": f"{url}/phoenix"},
        "otlp": {
            "OTEL_EXPORTER_OTLP_HEADERS": "x-token=otlp-key-0123",
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{url}/otlp",
        },
    }
