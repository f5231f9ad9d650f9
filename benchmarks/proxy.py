"""The proxy, recording to SQLite, beside nginx and LiteLLM: one worker each, in one run.

uv venv /tmp/litellm && uv pip install --python /tmp/litellm 'litellm[proxy]'
python benchmarks/proxy.py --litellm /tmp/litellm/bin/litellm
"""

import argparse
import os
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import proxy_load
import psutil
import uvloop

from turntape.serving import bind_listener
from turntape.testing.server import free_port

NGINX = """user root; daemon off; master_process off; pid {directory}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_buffer_size 1m; keepalive_requests 1000000;
  client_body_temp_path {directory}; proxy_temp_path {directory}; fastcgi_temp_path {directory};
  uwsgi_temp_path {directory}; scgi_temp_path {directory};
  upstream llm {{ server 127.0.0.1:{upstream}; keepalive 512; }}
  server {{
    listen 127.0.0.1:{port} backlog=1024;
    location / {{
      proxy_pass http://llm; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}"""
LITELLM = """model_list:
  - model_name: gpt-4o
    litellm_params: {{model: openai/gpt-4o, api_key: none, api_base: "http://127.0.0.1:{upstream}/v1"}}
litellm_settings: {{telemetry: false}}
general_settings: {{master_key: sk-benchmark-1}}
"""
OFFLINE = {
    f"LITELLM_LOCAL_{name}": "True"
    for name in (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
}
# Streams at once, seconds, milliseconds between tokens, messages of history, and whether starts are spread.
SCENARIOS = {
    "1 stream": (1, 2.5, 1, 4, True),
    "1 stream, 100 kB of history": (1, 1.5, 1, 200, True),
    "32 streams": (32, 2, 20, 4, True),
    "256 streams": (256, 4, 20, 4, True),
    "256 in the same instant": (256, 0, 20, 4, False),
}
SUSTAINED = (128, 6, 2, 4, True)


def start_process(stack: ExitStack, directory: Path, command: list, env: dict, **options) -> subprocess.Popen:
    clean = {name: value for name, value in os.environ.items() if not name.startswith("TURNTAPE_")}
    log = stack.enter_context((directory / "log").open("ab"))
    process = subprocess.Popen(
        list(map(str, command)), env=clean | env, cwd=directory, stdout=log, stderr=log, **options
    )
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


def start_all(
    stack: ExitStack, directory: Path, litellm: str | None
) -> dict[str, tuple[int, subprocess.Popen]]:
    listener = stack.enter_context(bind_listener("127.0.0.1", 0))
    upstream, descriptor = listener.getsockname()[1], listener.fileno()
    served = start_process(
        stack, directory, [sys.executable, proxy_load.__file__, descriptor], {}, pass_fds=[descriptor]
    )
    running = {"direct": (upstream, served)}
    if nginx := shutil.which("nginx"):
        (directory / "nginx.conf").write_text(
            NGINX.format(directory=directory, upstream=upstream, port=(port := free_port()))
        )
        running["nginx"] = (
            port,
            start_process(stack, directory, [nginx, "-e", "stderr", "-c", directory / "nginx.conf"], {}),
        )
    upstream_url = f"http://127.0.0.1:{upstream}"
    env = {"TURNTAPE_OPENAI_UPSTREAM": f"{upstream_url}/v1", "TURNTAPE_ANTHROPIC_UPSTREAM": upstream_url}
    command = [sys.executable, "-m", "turntape", "proxy", "--port", port := free_port()]
    running["turntape"] = (
        port,
        start_process(stack, directory, command, env | {"TURNTAPE_DATA_DIR": str(directory)}),
    )
    if litellm:
        (directory / "litellm.yaml").write_text(LITELLM.format(upstream=upstream))
        command = [litellm, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port := free_port()]
        running["LiteLLM"] = port, start_process(stack, directory, command, OFFLINE)
    for name, (port, process) in running.items():
        while True:
            assert process.poll() is None, f"{name} stopped:\n{(directory / 'log').read_text()}"
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
    return running


def get_cpu_s(process: subprocess.Popen) -> float:
    processes = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    return sum(sum(each.cpu_times()[:2]) for each in processes)


def count_stored_streams(directory: Path) -> int:
    """Streams whose raw bytes, usage and reply are all in the database."""
    complete = (
        "SELECT count(*) FROM llm_call WHERE outcome = 'ok' AND output_tokens = 50 AND reply_hash NOT NULL"
    )
    with (
        suppress(sqlite3.OperationalError),
        closing(sqlite3.connect(directory / "conversation_turns.db")) as database,
    ):
        return database.execute(complete).fetchone()[0]
    return 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--litellm", help="Its executable.")
    litellm = parser.parse_args().litellm
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (directory / ".env").touch()
        running = start_all(stack, directory, litellm)
        relayed = 0

        def run(
            name: str, streams: int, seconds: float, gap_ms: int, messages: int, stagger: bool
        ) -> list[float]:
            """Ends only once turntape has stored all that it relayed."""
            nonlocal relayed
            history_json = proxy_load.build_history(messages)
            times = uvloop.run(
                proxy_load.run_load(running[name][0], streams, seconds, gap_ms, history_json, stagger)
            )
            relayed += len(times) * (name == "turntape")
            deadline = time.monotonic() + 60
            while name == "turntape" and count_stored_streams(directory) < relayed:
                assert time.monotonic() < deadline, (
                    f"Only {count_stored_streams(directory)} of {relayed} were recorded."
                )
                time.sleep(0.05)
            return times

        for name in running:
            run(name, 8, 0.5, 1, 4, True)
        print("Added time to first token, in ms: median (95th percentile)")
        for title, scenario in SCENARIOS.items():
            cuts = {name: statistics.quantiles(run(name, *scenario), n=20) for name in running}
            direct = cuts.pop("direct")
            added = (
                f"{n} {1e3 * (c[9] - direct[9]):.2f} ({1e3 * (c[18] - direct[18]):.1f})"
                for n, c in cuts.items()
            )
            print(f"  {title:<30}", "   ".join(added), flush=True)
        print("Sustained streams a second, and CPU ms a stream")
        for name, (_, process) in running.items():
            started_at, used_s = time.monotonic(), get_cpu_s(process)
            count = len(run(name, *SUSTAINED))
            rate, cost_ms = (
                count / (time.monotonic() - started_at),
                1e3 * (get_cpu_s(process) - used_s) / count,
            )
            print(f"  {name:<10} {rate:7.1f} {cost_ms:7.2f}", flush=True)
        print(f"turntape relayed {relayed} streams and recorded {count_stored_streams(directory)}.")


if __name__ == "__main__":
    main()
