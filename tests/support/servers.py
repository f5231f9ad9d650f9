"""Restartable PostgreSQL and S3 servers on loopback.

As a script, it starts both, writes their URLs to the file in its argument, and waits for SIGTERM.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import psycopg

KEY_ID = "loopback"
SECRET = "loopback-s3-secret-0123456789"
BUCKET = "recordings"


def find_postgres():
    """Return the directory of PostgreSQL's programs, which Debian does not put on PATH."""
    initdb_path = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    return initdb_path and Path(initdb_path).resolve().parent


def find_weed():
    return shutil.which(os.environ.get("TEST_WEED", "weed"))


def find_free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self, command, **options):
        self._command = list(map(str, command))
        self._options = options
        self._process = None

    def start(self):
        with (self.directory / "log").open("ab") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self.directory, **self._options
            )
        deadline = time.monotonic() + 120
        while not self.is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                output = (self.directory / "log").read_text()[-3000:]
                raise RuntimeError(f"{self._command[0]} did not start. Its output ends:\n{output}")
            time.sleep(0.1)

    def stop(self):
        if self._process:
            self._process.send_signal(self.stop_signal)
            self._process.wait()

    def cpu_s(self):
        """Return the CPU time of the server and its child processes, including those that have exited."""
        server = psutil.Process(self._process.pid)
        return sum(sum(process.cpu_times()[:4]) for process in (server, *server.children()))

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # Simulates a crash: connections break, and the next start runs recovery.

    def __init__(self, *settings):
        self.directory = Path(tempfile.mkdtemp(prefix="turntape-postgres-"))
        (port,) = find_free_ports(1)
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        user = {"user": "postgres", "group": "postgres"} if os.getuid() == 0 else {}  # initdb refuses root.
        if user:
            shutil.chown(self.directory, **user)
        bin_directory = find_postgres()
        data_directory = self.directory / "data"
        initdb_options = [
            "-D",
            data_directory,
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-locale",
            "--no-sync",
        ]
        subprocess.run(
            [bin_directory / "initdb", *initdb_options],
            check=True,
            capture_output=True,
            cwd=self.directory,
            **user,
        )
        settings = ("listen_addresses=127.0.0.1", f"port={port}", "unix_socket_directories=", *settings)
        super().__init__(
            [bin_directory / "postgres", "-D", data_directory, *(f"--{setting}" for setting in settings)],
            **user,
        )

    def is_ready(self):
        try:
            psycopg.connect(self.url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True


def build_s3_env(endpoint, prefix):
    """Return the S3 variables. Explicit keys and an endpoint keep clients from contacting a cloud."""
    return {
        "TURNTAPE_RECORDINGS_URL": f"s3://{BUCKET}/{prefix}",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
    }


class Seaweed(Server):
    stop_signal = signal.SIGKILL

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="turntape-s3-"))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, find_free_ports(len(names)), strict=True))
        self.url = f"http://127.0.0.1:{ports['s3.port']}"
        self._socket_paths = [
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{ports[name]}.sock") for name in names[1::2]
        ]
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": KEY_ID, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = ports | {
            "dir": self.directory,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.electionTimeout": "1s",
            "master.raftHashicorp": "true",
            "master.volumeSizeLimitMB": 512,
            "volume.max": 32,
            "filer.localSocket": self.directory / "filer.sock",
            "s3.localSocket": self.directory / "s3.sock",
            "s3.config": self.directory / "s3.json",
            "s3.port.iceberg": 0,
        }
        command = [find_weed(), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        super().__init__(command, env={"HOME": str(self.directory)})

    def stop(self):
        super().stop()
        for path in self._socket_paths:  # SeaweedFS ignores its options for these paths.
            path.unlink(missing_ok=True)

    def is_ready(self):
        """Try a write. SeaweedFS creates the bucket at an administrator's first write."""
        from datetime import timedelta

        from obstore.exceptions import BaseError
        from obstore.store import S3Store

        keys = {"access_key_id": KEY_ID, "secret_access_key": SECRET, "aws_endpoint_url_s3": self.url}
        options = {"allow_http": True, "timeout": timedelta(seconds=2)}
        try:
            S3Store(BUCKET, **keys, client_options=options, retry_config={"max_retries": 0}).put("up", b"up")
        except BaseError, OSError:
            return False
        return True


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with Postgres("fsync=off", "max_connections=300") as postgres, Seaweed() as seaweed:
        Path(sys.argv[1]).write_text(f"{postgres.url} {seaweed.url}\n")
        signal.pause()
