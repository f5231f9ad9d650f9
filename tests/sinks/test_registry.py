import threading

import pytest

from turntape.core.errors import TurntapeError
from turntape.core.settings import Settings
from turntape.sinks.registry import create_sinks, prepare_sink

PLUGIN_SOURCE = """
from turntape.sinks.base import SinkFactory

class PlainSink:
    def write(self, record):
        pass

class ReleaseSinkFactory(SinkFactory):
    def prepare(self, settings):
        return [f"Release: {settings.release}"]

    def create_sinks(self, context):
        sink = PlainSink()
        sink.release = context.settings.release
        return [sink]
"""


@pytest.fixture
def plugin(project, monkeypatch):
    (project / "registry_plugin.py").write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(project)


def test_sink_class_is_instantiated_for_each_call(plugin):
    name = "registry_plugin:PlainSink"
    assert prepare_sink(name, Settings.load()) == [f"Sink: {name}"]
    (first,) = create_sinks(name, Settings.load())
    (second,) = create_sinks(name, Settings.load())
    assert type(first).__name__ == "PlainSink"
    assert first is not second


def test_third_party_factory_receives_settings(plugin, setenv):
    setenv({"TURNTAPE_RELEASE": "1.2"})
    name = "registry_plugin:ReleaseSinkFactory"
    assert prepare_sink(name, Settings.load()) == ["Release: 1.2"]
    assert [sink.release for sink in create_sinks(name, Settings.load())] == ["1.2"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("sqlit", "Use one of console, otel, store, wav, jsonl"), ("missing_module:Sink", "cannot be loaded")],
)
def test_unknown_sink_raises(name, message):
    with pytest.raises(TurntapeError, match=message):
        prepare_sink(name, Settings.load())


@pytest.mark.parametrize("name", ["store", "wav", "jsonl"])
def test_prepare_sink_starts_no_job(setenv, name):
    setenv({"TURNTAPE_RETENTION": "7d"})
    threads = set(threading.enumerate())
    prepare_sink(name, Settings.load())
    assert set(threading.enumerate()) <= threads
