import difflib
from itertools import pairwise
from types import SimpleNamespace

import pytest

from turntape.bot import roll_dice
from turntape.bot.provider_config import MissingKeyError, select_provider
from turntape.bot.settings import ProviderSettings, ServerSettings
from turntape.core.errors import TurntapeError
from turntape.core.providers import DEFAULT_MODELS
from turntape.core.settings import Settings

KEY = "key-0123456789"


@pytest.fixture
def write_dotenv(project):
    return lambda *lines: (project / ".env").write_text("\n".join(lines))


def get_provider_names(**preferred):
    settings = Settings.load().get_section(ProviderSettings)
    return " ".join(
        select_provider(stage, settings, preferred.get(stage)).provider for stage in DEFAULT_MODELS
    )


def create_key_lines(*vendors):
    return [f"{vendor}_API_KEY={KEY}" for vendor in vendors]


ALL_KEYS = create_key_lines("DEEPGRAM", "OPENAI", "ANTHROPIC", "CARTESIA")


@pytest.mark.parametrize(
    ("lines", "providers"),
    [
        ([], "local local local"),
        (["OPENAI_API_KEY=your_openai_api_key", "DEEPGRAM_API_KEY="], "local local local"),
        (ALL_KEYS, "deepgram openai cartesia"),
        (create_key_lines("DEEPGRAM", "ANTHROPIC"), "deepgram anthropic deepgram"),
        (["OPENAI_BASE_URL=http://127.0.0.1:11434/v1"], "local openai local"),
        (["OPENAI_BASE_URL=https://api.openai.com/v1/"], "local local local"),
        ([*ALL_KEYS, "TURNTAPE_LLM=Anthropic", "TURNTAPE_STT=LOCAL"], "local anthropic cartesia"),
    ],
)
def test_stage_uses_provider_with_key_or_endpoint(write_dotenv, lines, providers):
    write_dotenv(*lines)
    assert get_provider_names() == providers


def test_settings_and_missing_keys_override_preference(write_dotenv):
    write_dotenv(*ALL_KEYS, "TURNTAPE_TTS=cartesia")
    assert get_provider_names(llm="anthropic", tts="deepgram") == "deepgram anthropic cartesia"
    write_dotenv(*create_key_lines("OPENAI"))
    assert get_provider_names(llm="anthropic") == "local openai local"


def test_named_provider_without_key_has_no_fallback(write_dotenv):
    write_dotenv(*create_key_lines("OPENAI"), "TURNTAPE_LLM=anthropic")
    with pytest.raises(MissingKeyError, match="ANTHROPIC_API_KEY is not set"):
        get_provider_names()


@pytest.mark.parametrize("name", ["DEEPGRAM", "CARTESIA", "OPENAI", "ANTHROPIC"])
@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:9100",
        "ftp://127.0.0.1",
        "http://",
        "http://127.0.0.1:port",
        "http://[::1",
        "http://u:p@127.0.0.1",
    ],
)
def test_invalid_base_url_is_rejected(write_dotenv, name, url):
    write_dotenv(f"{name}_BASE_URL={url}")
    with pytest.raises(TurntapeError, match=f"^{name}_BASE_URL: write it like"):
        Settings.load().get_section(ProviderSettings)


@pytest.mark.parametrize("url", ["ws://127.0.0.1:9100", "HTTP://127.0.0.1:9100/", "WS://127.0.0.1:9100"])
def test_base_url_is_normalized(write_dotenv, url):
    write_dotenv(f"CARTESIA_BASE_URL={url}")
    assert (
        select_provider("tts", Settings.load().get_section(ProviderSettings)).socket_url
        == "ws://127.0.0.1:9100"
    )


def test_invalid_api_key_error_omits_the_key(write_dotenv):
    write_dotenv("OPENAI_API_KEY=“sk-0123456789”")
    with pytest.raises(TurntapeError, match=r"^OPENAI_API_KEY") as error:
        Settings.load().get_section(ProviderSettings)
    assert "0123456789" not in str(error.value)


def test_prompt_file_accepts_bom_and_crlf(write_dotenv, project):
    write_dotenv("TURNTAPE_PROMPT_FILE=prompt.txt")
    with pytest.raises(TurntapeError, match="TURNTAPE_PROMPT_FILE: cannot read"):
        Settings.load().get_section(ProviderSettings)
    (project / "prompt.txt").write_bytes("\ufeffBe brief.\r\nSay olá.\r\n".encode())
    assert Settings.load().get_section(ProviderSettings).read_custom_prompt() == "Be brief.\nSay olá."


def test_ice_servers_default_to_none_and_turn_needs_credentials(write_dotenv):
    assert Settings.load().get_section(ServerSettings).get_ice_config() == []
    servers = "TURNTAPE_ICE_SERVERS=stun:127.0.0.1:3478, turn:127.0.0.1?transport=tcp"
    write_dotenv(servers)
    with pytest.raises(TurntapeError, match="TURNTAPE_TURN_USERNAME"):
        Settings.load().get_section(ServerSettings)
    write_dotenv(servers, "TURNTAPE_TURN_USERNAME=ada", "TURNTAPE_TURN_PASSWORD=lovelace")
    assert Settings.load().get_section(ServerSettings).get_ice_config() == [
        {"urls": "stun:127.0.0.1:3478"},
        {"urls": "turn:127.0.0.1?transport=tcp", "username": "ada", "credential": "lovelace"},
    ]


async def test_roll_dice_covers_all_sides_and_rejects_invalid_input():
    results = []

    async def store_result(result):
        results.append(result)

    for sides in [2] * 60 + [0, "six"]:
        await roll_dice(SimpleNamespace(result_callback=store_result), sides)
    assert {result["rolled"] for result in results[:60]} == {1, 2}
    assert all("error" in result for result in results[60:])


def test_numbered_bots_are_short_and_differ_by_few_lines(repo):
    bots = [path.read_text().splitlines() for path in sorted(repo.glob("bots/00[123]-*.py"))]
    assert [len(bot) < 80 for bot in bots] == [True] * 3
    for earlier, later in pairwise(bots):
        assert 0 < sum(line.startswith("+ ") for line in difflib.ndiff(earlier, later)) <= 5
