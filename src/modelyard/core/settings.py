"""Settings, from `modelyard.toml` in the home and `MODELYARD_*` variables, which override it."""

import difflib
import logging
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_toml
from modelyard.core.telemetry import NO_TELEMETRY
from modelyard.core.validation import explain

DEFAULT_PORT = 8470
# The tests' own variables, and those that Kubernetes sets for a Service named modelyard.
_NOT_A_SETTING = re.compile(r"MODELYARD_(TEST_|(\w+_)?(SERVICE_(HOST|PORT)|PORT_\d))")
_RESERVED_POD_VARIABLES = {
    *("HOME", "TMPDIR", "HF_HOME", "POD_IP", "STORAGE_URI"),
    *("LLAMA_API_KEY", "REPLICA_KEY", "VLLM_API_KEY"),
    *NO_TELEMETRY,
}


def _default_home() -> Path:
    return platformdirs.user_data_path("modelyard", appauthor=False)


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


def _checked_key(key: str) -> str:
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise ValueError("A key must be printable ASCII")
    return key.strip()


def _checked_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("It should start with http:// or https://")
    return url


def _checked_origin(origin: str) -> str:
    """Return the origin as a browser writes it in a request."""
    origin = origin.strip().lower().removesuffix("/")
    if not (origin.isascii() and re.fullmatch(r"\*|[a-z][a-z\d+.-]*://[^\s/?#*@,]+", origin)):
        raise ValueError("An origin is a scheme and a host, such as https://app.example.com, or *")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


def _checked_pod_variables(variables: dict[str, str]) -> dict[str, str]:
    if reserved := sorted(_RESERVED_POD_VARIABLES & set(variables)):
        raise ValueError(f"Remove {', '.join(reserved)}, which Modelyard sets itself")
    return variables


class Toleration(BaseModel, extra="forbid", frozen=True, populate_by_name=True):
    """A pod's toleration of a node's taint, with Kubernetes' own field names."""

    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = Field(None, alias="tolerationSeconds")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MODELYARD_", env_ignore_empty=True, extra="forbid", frozen=True
    )

    home: Annotated[Path, AfterValidator(_absolute)] = Field(
        default_factory=_default_home,
        description="The folder for all state. The default is the platform's user data folder.",
    )
    url: str | None = Field(
        None, description="The server that commands call. The default is the home's own server."
    )
    api_key: Annotated[str, AfterValidator(_checked_key)] | None = Field(
        None,
        repr=False,
        description="The key that commands send. On a server's first start, also its admin key.",
    )
    database_url: str | None = Field(
        None,
        repr=False,
        description="An SQLite or PostgreSQL URL. The default is `modelyard.db` in the home.",
    )
    artifacts: str | None = Field(
        None,
        description="A folder or `s3://bucket/prefix`. The default is `artifacts` in the home.",
    )
    target: Literal["local", "kubernetes"] = Field(
        "local", description="Where jobs and replicas run."
    )
    lease_seconds: float = Field(
        15, ge=1, description="Another server takes over if the leader is silent for this long."
    )
    own_url: Annotated[str, AfterValidator(_checked_url)] | None = Field(
        None, description="The URL at which flows call this server, if not its listening address."
    )
    cors_origins: list[Annotated[str, AfterValidator(_checked_origin)]] = Field(
        [], description="The origins whose pages may call the inference routes, or `*` for any."
    )
    kubernetes_namespace: str | None = Field(
        None, description="The namespace for jobs and replicas, if not that of the credentials."
    )
    kubernetes_image: str = Field("modelyard:latest", description="The image that pods run.")
    kubernetes_gpu_image: str = Field(
        "modelyard:gpu", description="The image for vLLM, and for any pod that uses a GPU."
    )
    kubernetes_cores: int = Field(4, ge=1, description="The cores that each pod requests.")
    kubernetes_nodes: dict[str, str] = Field({}, description="Labels that a pod's node must have.")
    kubernetes_tolerations: list[Toleration] = Field(
        [], description="Taints that pods tolerate. Those with a GPU tolerate `nvidia.com/gpu` too."
    )
    kubernetes_gpu_runtime_class: str | None = Field(
        None, description="The RuntimeClass of pods that use a GPU, such as `nvidia`."
    )
    kubernetes_pull_secrets: list[str] = Field(
        [], description="The names of the Secrets with which pods pull their images."
    )
    kubernetes_env: Annotated[dict[str, str], AfterValidator(_checked_pod_variables)] = Field(
        {}, description="Extra environment variables for pods. Launch plans show their values."
    )
    vllm: str | None = Field(None, description="The `vllm` program, if not the one on the PATH.")
    llama_server: str | None = Field(
        None, description="Your own `llama-server` program, in place of the built-in one."
    )
    threads: int | None = Field(
        None, ge=1, description="The threads of each local replica. The default is one per core."
    )
    memory_gb: float | None = Field(
        None,
        gt=0,
        description="The memory to plan with. The default is the machine's, or 32 for a pod.",
    )
    gpu_gb: float | None = Field(
        None,
        ge=0,
        description="Each GPU's memory, in place of what the driver reports. 0 disables GPUs.",
    )
    job_start_seconds: float = Field(
        1800, gt=0, description="How long a job's pod may wait for a node and for its image."
    )
    job_silence_seconds: float = Field(
        600, gt=0, description="A job that shows no progress for this long is killed."
    )
    replica_start_seconds: float = Field(
        600, gt=0, description="How long a release or a request waits for a replica to be ready."
    )
    replica_stall_seconds: float = Field(
        300, gt=0, description="A busy replica that emits no token for this long is restarted."
    )
    slow_client_seconds: float = Field(
        10, gt=0, description="A stream is dropped once it has waited this long for its client."
    )
    drain_seconds: float = Field(
        300, ge=0, description="How long requests in flight keep an unneeded replica running."
    )
    judge_api_key: Annotated[str, AfterValidator(_checked_key)] | None = Field(
        None, repr=False, description="The API key for an external safety judge."
    )
    outside_keys: dict[str, Annotated[str, AfterValidator(_checked_key)]] = Field(
        {}, repr=False, description="The API keys of released external endpoints, by base URL."
    )
    webhook_url: Annotated[str, AfterValidator(_checked_url)] | None = Field(
        None,
        repr=False,
        description="Receives events for regressions, and failed, promoted and retired releases.",
    )
    webhook_secret: str | None = Field(
        None, repr=False, description="The secret that signs each webhook event."
    )
    access_log: bool = Field(
        True, description="Write a line to standard error for each inference request."
    )
    unit_requests: int = Field(
        64, ge=1, le=1000, description="The most requests in one unit of a batch."
    )
    attempt_seconds: float = Field(
        300, gt=0, le=86_400, description="A worker silent for this long loses its unit."
    )
    check_share: float = Field(
        0.1, ge=0, le=1, description="The share of a trusted worker's units that are validated."
    )
    conversation_days: float = Field(
        90, ge=0, le=36_500, description="How long battles' text and comments are retained."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="The least severe messages that `serve` writes to standard error."
    )
    log_prompts: bool = Field(False, description="Include request bodies in the access log.")
    otlp_endpoint: Annotated[str, AfterValidator(_checked_url)] | None = Field(
        default_factory=lambda: os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or None,
        validate_default=False,  # A bad value meant for another program must not break commands.
        description="An OTLP/HTTP trace collector. The default is `OTEL_EXPORTER_OTLP_ENDPOINT`.",
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings  # The file's values are passed as init arguments.

    @property
    def key_file(self) -> Path:
        return self.home / "admin.key"

    @property
    def address_file(self) -> Path:
        return self.home / "server.json"

    @property
    def bucket(self) -> str | None:
        return self.artifacts if self.artifacts and "://" in self.artifacts else None

    @property
    def artifacts_folder(self) -> Path:
        """The local artifact store, which is only a cache if there is a bucket."""
        if self.bucket:
            return self.home / "copies"
        return self.home / Path(self.artifacts or "artifacts").expanduser()

    @property
    def database(self) -> str:
        return self.database_url or f"sqlite:///{self.home / 'modelyard.db'}"

    @property
    def tools(self) -> Path:
        return self.home / "tools"


def _unknown_variables() -> Iterator[str]:
    """Yield a warning for each `MODELYARD_*` variable that is not a setting."""
    known = [f"MODELYARD_{name.upper()}" for name in Settings.model_fields]
    for name, value in os.environ.items():
        is_exempt = _NOT_A_SETTING.match(name) or value.startswith("tcp://")
        if name.upper().startswith("MODELYARD_") and name.upper() not in known and not is_exempt:
            (nearest,) = difflib.get_close_matches(name.upper(), known, n=1, cutoff=0)
            yield f"{name} is not a setting, and is ignored. Did you mean {nearest}?"


@cache  # A command loads its settings several times.
def _warn_once(warning: str) -> None:
    logging.getLogger(__name__).warning("%s", warning)


def load_settings() -> Settings:
    for warning in _unknown_variables():
        _warn_once(warning)
    file = _absolute(Path(os.environ.get("MODELYARD_HOME") or _default_home())) / "modelyard.toml"
    try:
        values = read_toml(file) if file.is_file() else {}
        return Settings(**{**values, "home": file.parent})
    except SettingsError as unreadable:
        raise ModelyardError(
            Code.INVALID_SETTINGS, f"{unreadable}.", "Write a table or a list as JSON."
        ) from None
    except ValidationError as invalid:
        error = explain(Settings, invalid.errors(), Code.INVALID_SETTINGS)
        hint = f"{error.hint} (Settings come from MODELYARD_* variables and {file}.)"
        raise ModelyardError(error.code, error.message, hint) from None
