import io
import sys
import uuid
from types import SimpleNamespace

import pytest
from support.proxy import Proxy, Upstream, get_unreachable_url

from turntape import cli
from turntape.testing import Rig


@pytest.fixture(autouse=True)
def disable_default_urls(project, monkeypatch):
    for name in ("PROXY_URL", "OPENAI_UPSTREAM", "ANTHROPIC_UPSTREAM"):
        monkeypatch.setenv(f"TURNTAPE_{name}", get_unreachable_url())


@pytest.fixture(scope="session")
def shared_upstream():
    upstream = Upstream()
    yield upstream
    upstream.close()


@pytest.fixture
def upstream(shared_upstream):
    shared_upstream.reset()
    return shared_upstream


@pytest.fixture(scope="session")
def shared_proxy(tmp_path_factory, shared_upstream):
    with Proxy(
        tmp_path_factory.mktemp("proxy"),
        TURNTAPE_OPENAI_UPSTREAM=f"{shared_upstream.url}/v1",
        TURNTAPE_ANTHROPIC_UPSTREAM=f"{shared_upstream.url}/claude",
        TURNTAPE_UPSTREAMS=f"Gemini={shared_upstream.url}/v1beta/openai/, gone={get_unreachable_url()}",
        TURNTAPE_PROXY_MAX_BODY_MB="8",
    ) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def shared_rig(tmp_path_factory):
    with Rig(llm_s=0, tokens_per_s=5000) as rig:
        upstreams = {
            f"TURNTAPE_{name}_UPSTREAM": rig.env[f"{name}_BASE_URL"] for name in ("OPENAI", "ANTHROPIC")
        }
        with Proxy(tmp_path_factory.mktemp("rig"), **upstreams) as proxy:
            yield rig, proxy, upstreams


@pytest.fixture
def session():
    return uuid.uuid4().hex


def configure_proxy_client(proxy, session, monkeypatch):
    monkeypatch.setenv("TURNTAPE_PROXY_URL", proxy.url)
    monkeypatch.setenv("TURNTAPE_DATA_DIR", str(proxy.data_dir))
    proxy.http.headers["X-Tapes-Session"] = session
    (proxy.data_dir / "checkout").unlink(missing_ok=True)
    return proxy


@pytest.fixture
def proxy(shared_proxy, upstream, session, monkeypatch):
    """A proxy in front of `upstream`. Its `http` client tags requests with `session`."""
    monkeypatch.setenv("TURNTAPE_OPENAI_UPSTREAM", f"{upstream.url}/v1")
    monkeypatch.setenv("TURNTAPE_ANTHROPIC_UPSTREAM", f"{upstream.url}/claude")
    return configure_proxy_client(shared_proxy, session, monkeypatch)


@pytest.fixture
def rig_proxy(shared_rig, session, monkeypatch):
    """A proxy in front of the rig's OpenAI and Anthropic."""
    rig, proxy, upstreams = shared_rig
    rig.heal()
    for name, value in upstreams.items():
        monkeypatch.setenv(name, value)
    return SimpleNamespace(rig=rig, proxy=configure_proxy_client(proxy, session, monkeypatch))


@pytest.fixture
def turntape(capsys, monkeypatch):
    """Return a function that runs a CLI command in this process."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exit_info:
            cli.run_app(cli.build_app(arguments), arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run
