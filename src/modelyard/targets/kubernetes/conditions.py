"""Interpretation of Pod and InferenceService statuses: readiness, and the causes of failures."""

from collections.abc import Iterator

from modelyard.targets.base import describe_exit
from modelyard.targets.kubernetes.manifests import JOB_CONTAINER, PORT, Object

_IMAGE_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_TRANSIENT_REASONS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_SIGKILL_EXIT_CODE = 137
_CRASH_LOG_LINES = 12


def url_of(pod: Object) -> str | None:
    """Return a pod's URL if it is ready and not terminating, or None."""
    address = _status(pod).get("podIP")
    if _condition(pod, "Ready").get("status") != "True" or is_leaving(pod) or not address:
        return None
    return f"http://[{address}]:{PORT}" if ":" in address else f"http://{address}:{PORT}"


def is_leaving(obj: Object) -> bool:
    return bool(obj["metadata"].get("deletionTimestamp"))


def has_started(pod: Object) -> bool:
    return _status(pod).get("phase") not in (None, "Pending")


def obstacle_to(pod: Object) -> str:
    """Return why a pod cannot start or was evicted, or "" if nothing is wrong."""
    if (scheduled := _condition(pod, "PodScheduled")).get("status") == "False":
        message = scheduled.get("message", "")
        shortages = {
            "nvidia.com/gpu": "No GPU is free",
            "Insufficient memory": "No node has enough memory",
        }
        summary = next(
            (text for key, text in shortages.items() if key in message), "No node can run it"
        )
        return _format_cause(summary, message)
    for container in _container_statuses(pod):
        waiting = container.get("state", {}).get("waiting") or {}
        if waiting.get("reason") in _IMAGE_PULL_REASONS:
            summary = f"The image {container['image']} cannot be pulled"
            return _format_cause(summary, waiting.get("message", waiting["reason"]))
        if waiting.get("reason") not in (None, *_TRANSIENT_REASONS):
            return _format_cause(waiting["reason"], waiting.get("message", ""))
    if _status(pod).get("reason"):  # For example, the pod was evicted.
        return _format_cause(_status(pod)["reason"], _status(pod).get("message", ""))
    return ""


def deaths_in(pod: Object) -> Iterator[tuple[str, str]]:
    """Yield each container's latest crash, as a unique id and a description."""
    for container in _container_statuses(pod):
        current, previous = (
            container.get(key, {}).get("terminated") for key in ("state", "lastState")
        )
        if not (terminated := current or previous) or is_leaving(pod):
            continue
        if container in _status(pod).get("initContainerStatuses", ()):
            if not terminated["exitCode"]:
                continue
            cause = "could not load the artifact"
        else:
            cause = (
                "ran out of memory"
                if _is_oom_killed(terminated)
                else describe_exit(_exit_status(terminated))
            )
        crash_id = f"{pod['metadata']['uid']} {container['name']} {terminated.get('containerID')}"
        yield (
            crash_id,
            "\n".join([cause, *terminated.get("message", "").splitlines()[-_CRASH_LOG_LINES:]]),
        )


def ending_of(pod: Object) -> tuple[int, str] | None:
    """Return a finished job pod's exit status and any known cause, or None if it is not done."""
    if _status(pod).get("phase") not in ("Succeeded", "Failed"):
        return None
    # A cluster may inject containers. Their status counts only if the job's own never ran.
    states = {c["name"]: c.get("state", {}).get("terminated") for c in _container_statuses(pod)}
    failures = (state for state in states.values() if state and state["exitCode"])
    terminated = states.get(JOB_CONTAINER) or next(failures, {"exitCode": _SIGKILL_EXIT_CODE})
    cause = "It ran out of memory." if _is_oom_killed(terminated) else obstacle_to(pod)
    return _exit_status(terminated), cause


def failure_of(service: Object) -> str:
    """Return the failure that KServe reports for an InferenceService, or "" if there is none."""
    failure = (_status(service).get("modelStatus") or {}).get("lastFailureInfo") or {}
    if failure.get("reason"):
        return _format_cause(f"KServe says {failure['reason']}", failure.get("message", ""))
    if (ready := _condition(service, "Ready")).get("status") == "False":
        return _format_cause(f"KServe says {ready.get('reason')}", ready.get("message", ""))
    return "" if _status(service) else "KServe has not reconciled it. Is its controller running?"


def deployment_mode(service: Object) -> str | None:
    """Return the deployment mode that KServe has recorded for a service, if it has yet."""
    return _status(service).get("deploymentMode")


def _status(obj: Object) -> Object:
    return obj.get("status") or {}


def _condition(obj: Object, kind: str) -> Object:
    return next((c for c in _status(obj).get("conditions") or () if c["type"] == kind), {})


def _container_statuses(pod: Object) -> list[Object]:
    kinds = ("initContainerStatuses", "containerStatuses")
    return [container for kind in kinds for container in _status(pod).get(kind) or ()]


def _is_oom_killed(terminated: Object) -> bool:
    return terminated.get("reason") == "OOMKilled"


def _exit_status(terminated: Object) -> int:
    """Convert a container's exit code to subprocess's convention, in which -N is signal N."""
    code = int(terminated["exitCode"])
    return 128 - code if 128 < code < 160 else code


def _format_cause(summary: str, detail: str) -> str:
    return f"{summary}: {' '.join(detail.split()):.300}".rstrip(":. ") + "."
