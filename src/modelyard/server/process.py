"""The server, which runs on its own thread so that a command can start it and then call it."""

import asyncio
import errno
import os
import secrets
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack
from functools import partial
from importlib import metadata
from typing import Self

import uvicorn

from modelyard.client.discovery import announce
from modelyard.core import machine
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.interpreter import tune_for_serving
from modelyard.core.settings import DEFAULT_PORT, Settings
from modelyard.pipeline.services import Services
from modelyard.schemas.release import ServerInfo
from modelyard.server import home
from modelyard.server.access_log import AccessLog
from modelyard.server.app import create_app
from modelyard.server.background import run_background_tasks
from modelyard.server.tracing import Tracing
from modelyard.serving.traffic import Traffic

SHUTDOWN_SECONDS = 30  # How long requests in flight may take to finish.


class _DrainingServer(uvicorn.Server):
    """Keeps listening while requests drain, because flows call their models through this port."""

    def __init__(self, config: uvicorn.Config, traffic: Traffic) -> None:
        super().__init__(config)
        self._traffic = traffic

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = time.monotonic() + SHUTDOWN_SECONDS
        await self._traffic.drain(SHUTDOWN_SECONDS)
        self.config.timeout_graceful_shutdown = max(int(deadline - time.monotonic()), 1)
        await super().shutdown(sockets)


class Server:
    """A running server. A temporary one lasts for one command, and starts replicas on demand."""

    url: str

    def __init__(
        self,
        settings: Settings,
        host: str = "127.0.0.1",
        port: int | None = None,
        *,
        temporary: bool = False,
        key_file: bool = False,
    ) -> None:
        self._settings, self._host, self._port = settings, host, 0 if temporary else port
        self._temporary, self._key_file = temporary, key_file
        self._started: Future[uvicorn.Server] = Future()
        self._thread = threading.Thread(target=self._run, name="server", daemon=True)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(home.lock_home(self._settings, timeout=0 if self._temporary else 3))
            self._socket = stack.enter_context(_listen(self._host, self._port))
            reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
            name = f"[{reachable}]" if ":" in reachable else reachable
            self.url = f"http://{name}:{self._socket.getsockname()[1]}"
            self._thread.start()
            self._started.result()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self._started.result().should_exit = True
            self._thread.join()

    def wait(self) -> None:
        """Block until the server stops. This tunes the interpreter for the whole process."""
        tune_for_serving()
        while self._thread.is_alive():
            threading.Event().wait(0.5)  # Interrupting `join` would corrupt the thread's state.

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=machine.new_event_loop) as runner:
                runner.run(self._serve())
        except BaseException as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _serve(self) -> None:
        settings = self._settings
        async with AsyncExitStack() as stack:
            stack.callback((tracing := Tracing(settings)).close)
            log = None
            if settings.access_log and not self._temporary:
                stack.callback((log := AccessLog()).close)
            stack.push_async_callback((services := Services.open(settings)).close)
            services.keyring.gateway_url = (settings.own_url or self.url).rstrip("/")
            add_key = partial(home.ensure_admin_key, settings=settings, in_file=self._key_file)
            await services.database.write(add_key)
            await services.leadership.renew()
            tasks = asyncio.create_task(run_background_tasks(services, temporary=self._temporary))
            stack.push_async_callback(asyncio.wait, [tasks])
            stack.callback(tasks.cancel)
            info = ServerInfo(
                version=metadata.version("modelyard"),
                instance=secrets.token_hex(16),
                address_file=str(settings.address_file),
                temporary=self._temporary,
            )
            config = uvicorn.Config(
                create_app(services, info, tracing, log),
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=75,  # Longer than clients' timeouts, so that they close first.
            )
            server = _DrainingServer(config, services.traffic)
            announce(settings, self.url, info, os.getpid())
            self._started.set_result(server)
            await server.serve([self._socket])


def _listen(host: str, port: int | None) -> socket.socket:
    """Listen on `port`. For None, use the default port, or any free one if that is taken."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = host, DEFAULT_PORT if port is None else port
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(host, 0)
        cause = str(error.strerror).partition(" (")[0]
        raise ModelyardError(
            Code.UNAVAILABLE if error.errno == errno.EADDRINUSE else Code.INVALID_SETTINGS,
            f"Cannot listen on {host}, port {address[1]}: {cause}.",
            "Choose another address with --host or --port.",
        ) from None
