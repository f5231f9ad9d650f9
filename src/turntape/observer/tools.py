"""Converts function call frames to tool events."""

from typing import Any

from pipecat.frames import frames

from turntape.core import events as ev
from turntape.core.messages import sanitize_json
from turntape.core.settings import mask_secrets
from turntape.recording.recorder import Recorder

TOOL_FRAME_TYPES = (
    frames.FunctionCallsStartedFrame,
    frames.FunctionCallInProgressFrame,
    frames.FunctionCallResultFrame,
    frames.FunctionCallCancelFrame,
)


class ToolListener:
    """Emits `ToolStarted` and `ToolFinished` for each tool call."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._running_call_ids: set[str] = set()

    def handle_frame(self, frame: frames.Frame) -> None:
        match frame:
            case frames.FunctionCallsStartedFrame():
                for call in frame.function_calls:
                    self._start_call(call)
            case frames.FunctionCallInProgressFrame() if frame.tool_call_id not in self._running_call_ids:
                self._start_call(frame)
            case frames.FunctionCallResultFrame() if frame.error:
                self._finish_call(frame, outcome="error", error=mask_secrets(frame.error))
            case frames.FunctionCallResultFrame() if frame.properties is None or frame.properties.is_final:
                self._finish_call(frame, result=frame.result)
            case frames.FunctionCallCancelFrame() if frame.run_llm:
                self._finish_call(frame, outcome="error", error="The tool timed out.")
            case frames.FunctionCallCancelFrame():
                self._finish_call(frame, outcome="cancelled")

    def _start_call(self, call: Any) -> None:
        self._running_call_ids.add(call.tool_call_id)
        self._emit_event(ev.ToolStarted, call, arguments=call.arguments)

    def _finish_call(self, call: Any, **fields: Any) -> None:
        self._running_call_ids.discard(call.tool_call_id)
        self._emit_event(ev.ToolFinished, call, **fields)

    def _emit_event(self, event_type: type[ev.Event], call: Any, **fields: Any) -> None:
        fields = {"call_id": call.tool_call_id, "name": call.function_name, **fields}
        self._recorder.emit(event_type, **sanitize_json(fields))
