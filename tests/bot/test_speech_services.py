"""What the numbered bots send to Deepgram: the endpoint of each model, and the training opt-out."""

import pytest
from support.serving import TurnCollector, serve_numbered_bot
from support.waiting import wait_until

from turntape.bot.provider_config import select_provider
from turntape.bot.settings import ProviderSettings
from turntape.core.settings import Settings
from turntape.doctor.speech import check_deepgram
from turntape.testing import Caller

STT_PATHS = {"nova-3-general": "/v1/listen", "flux-general-en": "/v2/listen"}


@pytest.fixture
def rig(rig, setenv):
    setenv(TURNTAPE_TTS="deepgram")
    rig.set(seconds_per_character=0.01)
    return rig


def get_opt_outs(rig):
    return {request.path: request.query.get("mip_opt_out") for request in rig.requests(kind="connect")}


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize("model", STT_PATHS)
@pytest.mark.parametrize(
    ("allows_training", "record", "expected"),
    [("", True, "true"), ("true", True, "false"), ("true", False, "true")],
)
async def test_call_opts_out_of_training_unless_allowed_and_recorded(
    rig, monkeypatch, model, allows_training, record, expected
):
    monkeypatch.setenv("TURNTAPE_STT_MODEL", model)
    monkeypatch.setenv("TURNTAPE_DEEPGRAM_TRAINING", allows_training)
    async with (
        serve_numbered_bot(rig, monkeypatch, TurnCollector()) as server,
        Caller(server.url, request_data={"record": record}),
    ):
        await wait_until(lambda: len(get_opt_outs(rig)) == 2)
    assert get_opt_outs(rig) == {STT_PATHS[model]: expected, "/v1/speak": expected}


@pytest.mark.parametrize("model", STT_PATHS)
@pytest.mark.parametrize(("allows_training", "expected"), [("", "true"), ("true", "false")])
def test_doctor_opts_out_of_training_unless_allowed(rig, monkeypatch, model, allows_training, expected):
    settings = {"TURNTAPE_STT_MODEL": model, "TURNTAPE_DEEPGRAM_TRAINING": allows_training}
    for name, value in (rig.env | settings).items():
        monkeypatch.setenv(name, value)
    for stage in ("stt", "tts"):
        check_deepgram(select_provider(stage, Settings.load().get_section(ProviderSettings)))
    assert get_opt_outs(rig) == {STT_PATHS[model]: expected, "/v1/speak": expected}
