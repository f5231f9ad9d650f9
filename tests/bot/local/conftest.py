import json

import pytest

from turntape.bot import local
from turntape.core.errors import TurntapeError

SMALL_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def create_deterministic_voice(directory):
    """Return the path of the default voice with its noise disabled, so its audio is reproducible."""
    from turntape.bot.local.piper import _get_voice_files

    voice_path = directory / "steady.onnx"
    if not voice_path.exists():
        model, config_file = _get_voice_files(local.LocalSettings().local_voice)
        config = json.loads(config_file.read_bytes())
        config["inference"] |= {"noise_scale": 0, "noise_w": 0}
        voice_path.with_suffix(".onnx.json").write_text(json.dumps(config))
        voice_path.symlink_to(model)
    return str(voice_path)


@pytest.fixture
def local_models(project, monkeypatch, needs, tmp_path_factory):
    """The real models, downloaded by the first test that asks for them."""
    monkeypatch.setenv("TURNTAPE_LOCAL_LLM_MODEL", SMALL_LLM)
    try:
        local.prepare_stt()
        local.prepare_llm()
        local.prepare_tts()
        monkeypatch.setenv("TURNTAPE_LOCAL_VOICE", create_deterministic_voice(tmp_path_factory.getbasetemp()))
    except TurntapeError as error:
        needs(False, f"the local models are not available: {error}")


@pytest.fixture
def synthesize(local_models):
    voice = local.tts.models.get(local.prepare_tts())
    return lambda text, rate=16_000: voice.speak(text, rate)
