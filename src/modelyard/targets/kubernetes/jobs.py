"""A Kubernetes Job, with its pod's streamed log."""

import asyncio
from collections import deque
from contextlib import suppress

from modelyard.core.errors import ModelyardError
from modelyard.targets.base import JobState
from modelyard.targets.kubernetes import conditions
from modelyard.targets.kubernetes.cluster import Cluster
from modelyard.targets.kubernetes.manifests import JOB_CONTAINER, NAME, Object

_NO_POD = "Kubernetes has created no pod for it; `kubectl describe job` says why."
_STARTING = "Its pod is starting, which may include pulling the image."
_MAX_BUFFERED_LINES = 2000
_RECONNECT_SECONDS = 0.2


class Job:
    def __init__(self, cluster: Cluster, manifest: Object) -> None:
        self._cluster, self._manifest = cluster, manifest
        self._name: str = manifest["metadata"]["labels"][NAME]
        self._uid = ""
        self._lines: deque[str] = deque(maxlen=_MAX_BUFFERED_LINES)
        self._log_task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Create the Job, or adopt one that an earlier leader created and replay its log."""
        self.close()
        created = await self._cluster.create(self._manifest)
        self._uid, self._log_task = created["metadata"]["uid"] if created else "", None

    async def poll(self) -> JobState:
        if not (jobs := (await self._cluster.seen("Job")).get(self._name)):
            await self.start()  # An outgoing leader deleted it.
            return JobState([], None)
        if not (pod := await self._pod()):
            (job,) = jobs.values()
            if (job.get("status") or {}).get("failed"):
                return JobState([], -9, "Its pod was removed.")
            return JobState([], None, _NO_POD)
        if conditions.has_started(pod) and not self._log_task:
            self._log_task = asyncio.create_task(self._follow_log(pod["metadata"]["name"]))
        result = conditions.ending_of(pod) if self._log_task and self._log_task.done() else None
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        obstacle = conditions.obstacle_to(pod) or ("" if conditions.has_started(pod) else _STARTING)
        return JobState(lines, *result or (None, obstacle))

    def close(self) -> None:
        if self._log_task:
            self._log_task.cancel()

    async def _pod(self) -> Object | None:
        """Return this Job's pod, ignoring any that an earlier Job of the same name left behind."""
        for pod in (await self._cluster.seen("Pod")).get(self._name, {}).values():
            if any(o["uid"] == self._uid for o in pod["metadata"].get("ownerReferences", ())):
                return pod
        return None

    async def _follow_log(self, name: str) -> None:
        """Follow the log until the pod ends. On reconnecting, skip the lines already read."""
        first_line, lines_read = None, 0
        while pod := await self._pod():
            had_ended, line_number = conditions.ending_of(pod), 0
            with suppress(ModelyardError):
                async for line in self._cluster.log(name, JOB_CONTAINER, follow=True):
                    if line_number == 0 and line != first_line:  # The kubelet rotated the log.
                        first_line, lines_read = line, 0
                    if (line_number := line_number + 1) > lines_read:
                        lines_read = line_number
                        self._lines.append(line)
            if had_ended:
                return
            await asyncio.sleep(_RECONNECT_SECONDS)
