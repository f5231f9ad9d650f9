import base64

import pytest
from support.backends import LANGFUSE_AUTHORIZATION, create_call, create_trace_sinks, send_call

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.sinks.otel.backends import BackendFactory
from turntape.sinks.registry import prepare_sink
from turntape.tracing import langfuse

KEYS = {"LANGFUSE_PUBLIC_KEY": "pk-lf-loopback", "LANGFUSE_SECRET_KEY": "sk-lf-loopback"}
ENABLED = {"ENABLE_TRACING": "true"}
ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
HEADERS = "OTEL_EXPORTER_OTLP_HEADERS"
SELF_HOSTED_URL = "https://lf.example"
OTLP_VARIABLES = {
    ENDPOINT: f"{SELF_HOSTED_URL}/api/public/otel",
    HEADERS: f"Authorization={LANGFUSE_AUTHORIZATION.replace(' ', '%20')}",
}
OTHER_AUTHORIZATION = "Authorization=Basic " + base64.b64encode(b"pk-other:sk-other").decode()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, []),
        ({"LANGFUSE_PUBLIC_KEY": "pk-lf-...", "LANGFUSE_SECRET_KEY": "your-secret-key"}, []),
        (KEYS | {"ENABLE_TRACING": "False"}, []),
        (KEYS | {"OTEL_SDK_DISABLED": "true"}, []),
        (KEYS | {"LANGFUSE_TRACING_ENABLED": "false"}, []),
        (ENABLED | KEYS | {"LANGFUSE_TRACING_ENABLED": "false"}, []),
        ({"DD_API_KEY": "k", "WANDB_API_KEY": "k", "COVAL_API_KEY": "k", ENDPOINT: "http://a.example"}, []),
        (KEYS, ["Langfuse at https://cloud.langfuse.com"]),
        (ENABLED | KEYS, ["Langfuse at https://cloud.langfuse.com"]),
        (KEYS | {"LANGFUSE_HOST": f"{SELF_HOSTED_URL}/"}, [f"Langfuse at {SELF_HOSTED_URL}"]),
        (
            KEYS | {"LANGFUSE_HOST": "https://old.example", "LANGFUSE_BASE_URL": SELF_HOSTED_URL},
            [f"Langfuse at {SELF_HOSTED_URL}"],
        ),
        (
            KEYS | {"LANGFUSE_BASE_URL": f"{SELF_HOSTED_URL}/api/public/otel"},
            [f"Langfuse at {SELF_HOSTED_URL}"],
        ),
        (ENABLED | OTLP_VARIABLES, [f"Langfuse at {SELF_HOSTED_URL}"]),
        (ENABLED | OTLP_VARIABLES | KEYS, [f"Langfuse at {SELF_HOSTED_URL}"]),
        (
            ENABLED | OTLP_VARIABLES | KEYS | {HEADERS: "Authorization=Basic%20<base64>"},
            [f"Langfuse at {SELF_HOSTED_URL}"],
        ),
        (KEYS | {ENDPOINT: OTLP_VARIABLES[ENDPOINT]}, [f"Langfuse at {SELF_HOSTED_URL}"]),
        (
            ENABLED
            | OTLP_VARIABLES
            | KEYS
            | {HEADERS: OTHER_AUTHORIZATION, "LANGFUSE_HOST": SELF_HOSTED_URL},
            [f"Langfuse at {SELF_HOSTED_URL}"],
        ),
        (
            ENABLED | OTLP_VARIABLES | KEYS | {HEADERS: OTHER_AUTHORIZATION},
            ["Langfuse at https://cloud.langfuse.com", f"Langfuse at {SELF_HOSTED_URL}"],
        ),
        (ENABLED, ["OTLP at http://localhost:4318/v1/traces"]),
        (ENABLED | {ENDPOINT: "http://a.example", "OTEL_TRACES_EXPORTER": "none"}, []),
        (ENABLED | {ENDPOINT: "http://a.example:4317"}, ["OTLP over gRPC at http://a.example:4317"]),
        (ENABLED | {ENDPOINT: "a.example:4317"}, ["OTLP over gRPC at https://a.example:4317"]),
        (
            ENABLED | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://a.example/in"},
            ["OTLP at http://a.example/in"],
        ),
        (
            {"TURNTAPE_TRACES": "Datadog, datadog", "DD_API_KEY": "k", "DD_SITE": "datadoghq.eu"},
            ["Datadog at https://otlp.datadoghq.eu"],
        ),
    ],
)
def test_variables_select_backends(configure, variables, expected):
    configure(variables)
    backends = BackendFactory(Settings.load()).create_configured()
    assert [backend.exporter.endpoint.where for backend in backends] == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"LANGFUSE_PUBLIC_KEY": "pk-lf-1"}, "needs LANGFUSE_SECRET_KEY"),
        ({"LANGFUSE_PUBLIC_KEY": "sk-lf-hidden", "LANGFUSE_SECRET_KEY": "pk-lf-1"}, "swapped"),
        (KEYS | {"LANGFUSE_SECRET_KEY": "sk-lf-hidden”"}, "LANGFUSE_SECRET_KEY contains"),
        (KEYS | {"LANGFUSE_HOST": "us.cloud.langfuse.com"}, "LANGFUSE_HOST: write it like"),
        (KEYS | {"LANGFUSE_HOST": "https://me:hidden@lf.example"}, "LANGFUSE_HOST: write it like"),
        (ENABLED | OTLP_VARIABLES | {HEADERS: "Authorization=Basic%20<base64>"}, "needs keys"),
        (ENABLED | {ENDPOINT: OTLP_VARIABLES[ENDPOINT]}, "needs keys"),
        (ENABLED | {HEADERS: "Bearer hidden"}, "name=value"),
        (ENABLED | {HEADERS: "a=hidden%0D%0Ab: c"}, "a header cannot have"),
        (ENABLED | {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "use http/protobuf or grpc"),
        (ENABLED | {"OTEL_EXPORTER_OTLP_TIMEOUT": "soon"}, "TIMEOUT"),
        (ENABLED | {"OTEL_EXPORTER_OTLP_CERTIFICATE": "ca.pem"}, "no file"),
        ({"ENABLE_TRACING": "perhaps"}, "ENABLE_TRACING"),
        ({"TURNTAPE_TRACES": "datadgo"}, "Choose from langfuse, coval"),
        ({"TURNTAPE_TRACES": "langfuse"}, "LANGFUSE_PUBLIC_KEY"),
        ({"TURNTAPE_TRACES": "weave", "WANDB_API_KEY": "hidden"}, "needs WANDB_ENTITY"),
        ({"TURNTAPE_TRACES": "coval", "COVAL_API_KEY": "k", "TURNTAPE_TRACE_TEXT": "0"}, "transcript"),
    ],
)
def test_invalid_setting_is_reported_without_secrets(configure, variables, message):
    configure(variables)
    with pytest.raises(TurntapeError, match=message) as raised:
        prepare_sink("otel", Settings.load())
    assert "hidden" not in str(raised.value)


def test_prepare_reports_trace_status(configure):
    configure(KEYS, ENABLE_TRACING="false", TURNTAPE_TRACE_AUDIO="yes", TURNTAPE_TRACE_TEXT="no")
    assert (prepare_sink("otel", Settings.load()), create_trace_sinks()) == (
        ["Traces: off (ENABLE_TRACING is false)"],
        [],
    )
    configure(ENABLED)
    assert prepare_sink("otel", Settings.load()) == [
        "Traces: Langfuse at https://cloud.langfuse.com, with audio, without text"
    ]


@pytest.mark.parametrize("with_keys", [False, True])
def test_otlp_variables_in_env_file_send_to_langfuse_once(langfuse_server, project, monkeypatch, with_keys):
    for name in () if with_keys else langfuse_server.langfuse_env:
        monkeypatch.delenv(name)
    lines = [
        "ENABLE_TRACING=True",
        f'{ENDPOINT}="{langfuse_server.url}/api/public/otel"',
        f"{HEADERS}='{OTLP_VARIABLES[HEADERS]}'",
    ]
    (project / ".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    call, turns = create_call()
    send_call(call, turns)

    assert len(langfuse_server.get_accepted_requests(langfuse.OTLP_PATH)) == len(turns)
    assert len(langfuse_server.scores) == 9
    assert [path.name for path in project.iterdir()] == [".env"]  # A bot that only traces creates no store.
