"""Real PostgreSQL and SeaweedFS from conda-forge, on loopback."""

import asyncio
import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import boto3
import psycopg
import pytest
import rattler
from filelock import FileLock

from tests.support.servers import eventually

ROOT = Path(__file__).parents[2]
PACKAGES = ["postgresql 18.*", "seaweedfs", "etcd", "kubernetes-server", "openssl"]
AS_NOBODY = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}  # PostgreSQL refuses root


def install_programs(name="services", packages=PACKAGES):
    folder = ROOT / ".tools" / name
    if AS_NOBODY and not all(each.stat().st_mode & 1 for each in (ROOT, *ROOT.parents)):
        folder = Path("/var/cache/modelyard-tests", name)
    folder.parent.mkdir(exist_ok=True)

    async def install():
        cache = folder.with_name("services-cache")
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, folder, cache / "packages", show_progress=False)

    with FileLock(folder.with_name("services.lock")), ThreadPoolExecutor() as elsewhere:
        if not (folder / "whole").exists():
            elsewhere.submit(asyncio.run, install()).result()  # this thread may be running a loop
            (folder / "whole").touch()
    return folder / "bin"


def free_port():
    """Under the range that connections draw on, so that it is still free in a moment."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


class Service:
    def __init__(self, argv, log, **options):
        self._argv, self._log, self._options = list(map(str, argv)), log, options
        self.process = None

    def start(self, is_ready):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._argv, stdout=log, stderr=log, **self._options)

        def answers():
            assert self.process.poll() is None, self._log.read_text()[-2000:]
            with suppress(Exception):
                return is_ready()

        eventually(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Postgres:
    def __init__(self, programs):
        self._folder, port = Path(tempfile.mkdtemp(dir="/tmp")), free_port()
        if AS_NOBODY:
            shutil.chown(self._folder, "nobody")
        data, self._url = self._folder / "data", f"postgresql://test@127.0.0.1:{port}"
        made = [programs / "initdb", data, "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync"]
        subprocess.run(made, check=True, capture_output=True, **AS_NOBODY)
        argv = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""]
        self._service = Service(argv, self._folder / "log", **AS_NOBODY)
        self.start()

    def start(self):
        self._service.start(lambda: self._execute("SELECT 1"))

    def stop(self):
        self._service.process.send_signal(3)  # at once, as in a crash
        self._service.process.wait()

    def new_database(self):
        self._execute(f"CREATE DATABASE {(name := f'd{secrets.token_hex(6)}')}")
        return f"{self._url}/{name}"

    def close(self):
        self.stop()
        shutil.rmtree(self._folder)

    def _execute(self, statement):
        with psycopg.connect(f"{self._url}/postgres", autocommit=True) as connection:
            return connection.execute(statement)


class S3:
    def __init__(self, programs, folder):
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": (secret := secrets.token_hex(16)),
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        keys = [{"accessKey": "test", "secretKey": secret}]
        actions = ["Admin", "Read", "Write", "List"]
        identity = {"name": "test", "credentials": keys, "actions": actions}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        argv = [programs / "weed", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        argv += ["-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=1000"]
        argv += ["-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"]
        argv += ["-master.peers=none", "-master.volumePreallocate=false"]
        argv += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        argv += [f"-{flag}={port}" for flag, port in ports.items()]
        self._service = Service(argv, folder / "log", cwd=folder)
        self.client = boto3.session.Session("test", secret, region_name="us-east-1").client(
            "s3", endpoint_url=self.env["AWS_ENDPOINT_URL"]
        )
        self.kill = self._service.kill
        self.start()

    def start(self):
        self._service.start(
            lambda: self.client.put_object(Bucket="probe", Key="a", Body=b"a" * 9999)
        )

    def new_bucket(self):
        """It is not made."""
        return f"s3://b{secrets.token_hex(6)}/yard"

    def keys(self, url):
        listed = self.client.list_objects_v2(Bucket=url.split("/")[2]).get("Contents", ())
        return [item["Key"].removeprefix("yard/") for item in listed]


@pytest.fixture(scope="session")
def programs():
    try:
        return install_programs()
    except Exception as error:  # rattler's errors share no base class
        pytest.skip(f"conda-forge's servers cannot be installed: {error}")


@pytest.fixture(scope="session")
def postgres(programs):
    server = Postgres(programs)
    yield server
    server.close()


@pytest.fixture(scope="session")
def s3(programs, tmp_path_factory):
    server = S3(programs, tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server
    server.kill()


@pytest.fixture
def shared(postgres, s3):
    """The settings of a home that several servers can share."""
    return {"database_url": postgres.new_database(), "artifacts": s3.new_bucket()}


def as_env(settings):
    return {f"MODELYARD_{name.upper()}": value for name, value in settings.items()}
