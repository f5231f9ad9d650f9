import pytest

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings, mask_secrets, read_variables


def test_env_file_with_bom_and_crlf(project):
    text = "# Keys\r\n\r\nexport turntape_release = \"v 1\" # note\r\nTURNTAPE_TAGS='a, b,'\r\n"
    (project / ".env").write_bytes(text.encode("utf-8-sig"))
    assert (Settings.load().release, Settings.load().tags) == ("v 1", ("a", "b"))


def test_environment_overrides_env_file_even_when_blank(project, monkeypatch):
    (project / ".env").write_text("TURNTAPE_RELEASE=file\nTURNTAPE_ENVIRONMENT=file\n")
    monkeypatch.setenv("TURNTAPE_RELEASE", "real")
    monkeypatch.setenv("TURNTAPE_ENVIRONMENT", "")
    assert (Settings.load().release, Settings.load().environment) == ("real", None)


@pytest.mark.parametrize(
    "value", ["", "your_openai_api_key", "your-key-here", "sk-your-key", "<key>", "sk-..."]
)
def test_placeholder_is_unset(project, value):
    (project / ".env").write_text(f"OPENAI_API_KEY={value}\n")
    assert "OPENAI_API_KEY" not in read_variables()


def test_subdirectory_uses_project_settings(project, monkeypatch):
    (project / ".env").write_text("TURNTAPE_RELEASE=1\n")
    (project / "bots").mkdir()
    monkeypatch.chdir(project / "bots")
    assert (Settings.load().release, Settings.load().data_dir) == ("1", project / "db-and-recordings")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"A=1\n\nOPENAI_API_KEY: sk-secret-secret\n", "line 3"),
        (b'OPENAI_API_KEY="sk-secret-secret\n', "line 1"),
        ("OPENAI_API_KEY=sk-secret-secret".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_env_file_error_omits_values(project, content, cause):
    (project / ".env").write_bytes(content)
    with pytest.raises(TurntapeError, match=cause) as raised:
        Settings.load()
    assert "secret" not in str(raised.value)


def test_secrets_are_masked(project):
    (project / ".env").write_text("CARTESIA_API_KEY=sk_car_12345678\n")
    assert mask_secrets("refused ?api_key=sk_car_12345678&v=1") == "refused ?api_key=[key]&v=1"
