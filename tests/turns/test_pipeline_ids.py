"""The ids that a real Pipecat pipeline's events carry."""

import pytest
from pipecat.frames.frames import TTSSpeakFrame
from support.pipeline_call import PipelineCall
from support.waiting import wait_until

from turntape.core import events as ev
from turntape.store.calls import load_events
from turntape.turns.event_queries import TTS_EVENTS, sort_events

PLAYBACK_EVENTS = (ev.PlaybackStarted, ev.TextPlayed, ev.PlaybackStopped)


@pytest.mark.usefixtures("simulated_clock")
async def test_ids_link_each_request_to_its_playback(rig, store):
    async with PipelineCall(rig).call() as call:
        await call.worker.queue_frame(TTSSpeakFrame("Hello there."))
        await wait_until(lambda: call.turns)
        await call.ask("What is your name?")
    with store.read() as connection:
        events = sort_events(load_events(connection, call.turns[0].session_id))
    requests = [event for event in events if isinstance(event, ev.TtsSpeakRequested | ev.LlmRequested)]
    assert [type(request) for request in requests] == [ev.TtsSpeakRequested, ev.LlmRequested]
    for request in requests:
        assert request.request_id is not None
        tts_events = [
            event
            for event in events
            if isinstance(event, TTS_EVENTS) and event.request_id == request.request_id
        ]
        assert tuple(map(type, tts_events)) == TTS_EVENTS
        (context_id,) = {event.context_id for event in tts_events}
        assert context_id is not None
        playback_types = {
            type(event)
            for event in events
            if isinstance(event, PLAYBACK_EVENTS) and event.context_id == context_id
        }
        assert playback_types == set(PLAYBACK_EVENTS)
