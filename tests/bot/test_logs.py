import subprocess
import sys

KEY = "sk-0123456789abcdef"
LOGGING_SCRIPT = """
import logging, os
from loguru import logger
from turntape.bot.logs import configure_logs
from turntape.core.settings import Settings

configure_logs("debug", Settings.load())
key = os.environ["OPENAI_API_KEY"]
logger.debug("the caller said \\x1b[2Jhello")
logging.getLogger("a.library").warning("header %s", key)
try:
    raise ValueError(f"refused {key}")
except ValueError:
    logger.exception("failed")
"""


def test_debug_logs_omit_api_keys_and_escape_codes(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    log = subprocess.run(
        [sys.executable, "-c", LOGGING_SCRIPT], capture_output=True, text=True, check=True
    ).stderr
    assert all(text in log for text in ("hello", "header [key]", "ValueError: refused [key]"))
    assert KEY not in log
    assert "\x1b" not in log
