"""Three bots, a proxy and a dashboard on shared PostgreSQL and S3. TEST_OUTAGE_S sets the outages' length."""

import asyncio
import io
import os
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack
from itertools import cycle

import httpx2
import psycopg
import pytest
import soundfile
from sqlalchemy import select
from support.filled import count_table_rows
from support.pipeline_call import find_sound_intervals
from support.servers import Postgres, Seaweed, build_s3_env, find_free_ports, find_postgres, find_weed
from support.waiting import block_until

from turntape.store import Store
from turntape.store.migrate import _ADVISORY_LOCK
from turntape.store.schema import conversation, conversation_turn, raw_call
from turntape.testing import BotProcess, Caller

OUTAGE_S = float(os.environ.get("TEST_OUTAGE_S", 2))
QUESTIONS = ["What is your name?", "How much does it cost?", "What time do you open tomorrow?"]
BLOCKED_LOCK_COUNT_SQL = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"


def start_command(stack, env, *arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", "turntape", *map(str, arguments), "--attached"],
        env=os.environ | env,
        stdin=subprocess.PIPE,
    )
    stack.enter_context(process)  # Exiting the stack closes its stdin, which stops it.


class LoopingCaller:
    """Asks questions in a loop until `hang_up`."""

    def __init__(self, caller, questions):
        self.asked_questions = []
        self._is_active = True
        self._task = asyncio.create_task(self._ask_questions(caller, cycle(questions)))

    async def _ask_questions(self, caller, questions):
        await caller.listen()
        while self._is_active:
            question = next(questions)
            assert (await caller.ask(question)).latency_s is not None
            self.asked_questions.append(question)
        await caller.hang_up()

    async def wait_for_next_turn(self):
        turn_count = len(self.asked_questions)
        while len(self.asked_questions) == turn_count and not self._task.done():
            await asyncio.sleep(0.05)

    async def hang_up(self):
        self._is_active = False
        await self._task


async def run_calls_during_outages(bots, servers):
    """End one call during each outage, and keep the last one open through both."""
    async with AsyncExitStack() as stack:
        callers = [await stack.enter_async_context(Caller(bot.url, timeout_s=60)) for bot in bots]
        looping_callers = [
            LoopingCaller(caller, QUESTIONS[index:] + QUESTIONS[:index])
            for index, caller in enumerate(callers)
        ]
        await looping_callers[-1].wait_for_next_turn()
        for looping_caller, bot, server, expected_warning in zip(
            looping_callers, bots, servers, ("The store sink failed", "Upload failed"), strict=False
        ):
            server.stop()
            await asyncio.gather(
                asyncio.sleep(OUTAGE_S), looping_caller.hang_up(), looping_callers[-1].wait_for_next_turn()
            )
            await asyncio.to_thread(bot.wait_for_output, expected_warning)
            await asyncio.to_thread(server.start)
        await looping_callers[-1].hang_up()
    return [looping_caller.asked_questions for looping_caller in looping_callers]


@pytest.mark.realtime
@pytest.mark.timeout(400)
def test_hosts_migrate_concurrently_and_lose_nothing_in_outages(rig, repo, project, needs):
    needs(find_postgres() and find_weed(), "PostgreSQL's and SeaweedFS's programs are needed")
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        seaweed = stack.enter_context(Seaweed())
        proxy_port, dashboard_port = find_free_ports(2)
        shared_env = rig.env | build_s3_env(seaweed.url, "calls") | {"TURNTAPE_DATABASE_URL": postgres.url}
        shared_env["TURNTAPE_PROXY_URL"] = f"http://127.0.0.1:{proxy_port}"
        host_envs = (shared_env | {"TURNTAPE_DATA_DIR": f"host-{index}"} for index in range(5))
        with psycopg.connect(postgres.url, autocommit=True) as lock_connection:
            # Each host sees an empty database, and blocks on this lock until all five are ready to migrate.
            lock_connection.execute("SELECT pg_advisory_lock(%s)", [_ADVISORY_LOCK])
            start_command(stack, next(host_envs), "proxy", "--port", proxy_port)
            start_command(stack, next(host_envs), "dashboard", "--port", dashboard_port)
            bots = [BotProcess(repo / "bots" / "003-bot-sqlite.py", env=env) for env in host_envs]
            for bot in bots:
                stack.callback(bot.close)
            block_until(lambda: lock_connection.execute(BLOCKED_LOCK_COUNT_SQL).fetchone() == (5,), 150)
        for bot in bots:
            bot.wait_until_ready()

        asked_questions = asyncio.run(run_calls_during_outages(bots, (postgres, seaweed)))

        block_until(lambda: not [*project.glob("host-*/*/*.wav"), *project.glob("host-*/live/*")], 90)
        store = Store.open(postgres.url, project)
        stack.callback(store.close)
        with store.read() as connection:
            calls = connection.execute(select(conversation).order_by("started_at")).all()
            turns = connection.execute(select(conversation_turn).order_by("turn_number")).all()
        assert [(call.end_reason, call.dropped) for call in calls] == [("hangup", None)] * 3
        for call, questions in zip(calls, asked_questions, strict=True):
            call_turns = [turn for turn in turns if turn.session_id == call.session_id]
            assert [turn.user_speech_text for turn in call_turns] == [None, *questions]
            address = f"http://127.0.0.1:{dashboard_port}/api/sessions/{call.session_id}/audio"
            audio, rate = soundfile.read(
                io.BytesIO(httpx2.get(address, trust_env=False).content), dtype="int16"
            )
            assert len(audio) / rate == pytest.approx(call.ended_at - call.started_at, abs=0.5)
            ends = [end_s for _, end_s in find_sound_intervals(audio[:, 0], rate)]
            assert all(min(abs(turn.caller_end_s - end_s) for end_s in ends) < 0.3 for turn in call_turns[1:])
        block_until(lambda: count_table_rows(store, raw_call) >= len(turns) - len(calls), 90)
        print(f"{len(turns)} turns in {len(calls)} calls")
