"""Runs the call server in the test's process."""

import asyncio
import runpy
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import uvicorn

from turntape.bot.banner import Banner
from turntape.bot.call_manager import CallManager
from turntape.bot.server import create_app
from turntape.bot.settings import ServerSettings
from turntape.core.settings import Settings
from turntape.serving import AccessPolicy, bind_listener, get_listener_url

BOTS_DIRECTORY = Path(__file__).parents[2] / "bots"


@asynccontextmanager
async def serve_bot(bot, *, config_error=None, get_page_config=dict, policy_host="127.0.0.1", **settings):
    """Serve `bot` on loopback. `policy_host` is the bind address that the access policy assumes."""
    settings = ServerSettings(ice_addresses=("127.0.0.1",), **settings)
    call_manager = CallManager(bot, settings.max_calls, config_error)
    app = create_app(
        call_manager, AccessPolicy.for_host(policy_host, Settings.load()), settings, get_page_config
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    listener = bind_listener("127.0.0.1", 0)
    url = get_listener_url(listener)
    server_task = asyncio.create_task(server.serve([listener]))
    try:
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as http:
            yield SimpleNamespace(url=url, http=http, call_manager=call_manager)
    finally:
        await call_manager.hang_up_all()
        server.should_exit = True
        await server_task


def serve_numbered_bot(rig, monkeypatch, *sinks, **settings):
    """Serve bot 001 on the providers of `rig`, with `sinks` added to its default ones."""
    for name, value in rig.env.items():
        monkeypatch.setenv(name, value)
    module = runpy.run_path(str(BOTS_DIRECTORY / "001-bot-simple.py"))
    module["SINKS"].extend(sinks)
    banner = Banner("001-bot-simple", module["SINKS"], Settings.load(), "http://127.0.0.1:1")
    banner.providers = module["PROVIDERS"]
    banner.providers.build()
    return serve_bot(module["bot"], get_page_config=banner.get_page_config, **settings)


class TurnCollector:
    """A sink that stores its turns in a list."""

    def __init__(self):
        self.turns = []

    def write(self, turn):
        self.turns.append(turn)


def get_turntape_messages(messages, message_type):
    return [
        message
        for message in messages
        if (message.get("label"), message["type"]) == ("turntape", message_type)
    ]
