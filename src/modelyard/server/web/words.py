"""The pages' wording: a plain label and an explanation for each stored word, and times."""

from datetime import UTC, datetime
from typing import NamedTuple


class Term(NamedTuple):
    label: str
    tone: str = ""  # A CSS class: good, bad, warn or active.
    meaning: str = ""


# By subject, because one word can mean two things. A word that is not here is shown as it is.
TERMS: dict[str, dict[str, Term]] = {
    "release": {
        "live": Term("live", "good", "It serves the requests that name its model."),
        "canary": Term("canary", "active", "It serves a share of its model's requests."),
        "deployed": Term("deployed", "active", "It is running, and can be called by its own id."),
        "pending": Term("in progress", "warn", "It is being built or checked, or is queued."),
        "failed": Term("failed", "bad", "It failed a check, or could not be built."),
        "cancelled": Term("cancelled", "", "Someone stopped it before it finished."),
        "inactive": Term("inactive", "", "It is stopped, and can be redeployed."),
        "torndown": Term("torn down", "", "It is stopped for good."),
    },
    "verdict": {
        "passed": Term("passed", "good", "It is within the limit."),
        "failed": Term("failed", "bad", "It is outside the limit."),
        "measured": Term("no limit", "", "It was measured, but nothing could have failed it."),
        "skipped": Term("skipped", "", "The check did not run."),
        "error": Term("error", "bad", "The check could not run, which never counts as a pass."),
    },
    "health": {
        "ready": Term("ready", "good", "A replica accepts requests."),
        "starting": Term("starting", "warn", "A replica is loading, and requests wait for it."),
        "failing": Term("failing", "bad", "No replica starts, so requests fail."),
        "stopped": Term("scaled to zero", "", "The next request starts a replica."),
        "paused": Term("paused", "warn", "Requests wait while its replacement is checked."),
        "external": Term("external", "", "It is another server, whose health is not watched."),
    },
    "arena": {
        "live": Term("live", "good", "It serves the requests that name its model."),
        "challenger": Term("on trial", "active", "Votes will promote it or retire it."),
        "waiting": Term("queued for trial", "", "Its trial starts when another ends."),
        "benched": Term("trial over", "", "It is still deployed, but votes cannot promote it."),
        "baseline": Term("baseline", "", "It is an external endpoint, which is only rated."),
        "canary": Term("canary", "active", "It serves a share of its model's requests."),
        "deployed": Term("deployed", "active", "It takes part in battles, and is not live."),
        "torndown": Term("torn down"),
    },
    "trial": {
        "better": Term("promoted", "good"),
        "worse": Term("retired as worse", "bad"),
        "undecided": Term("retired as undecided"),
    },
    "batch": {
        "validating": Term("validating", "active", "Its file is being read."),
        "in_progress": Term("in progress", "active"),
        "finalizing": Term("finalizing", "active", "Its result files are being written."),
        "completed": Term("completed", "good", "Every request was answered."),
        "some_failed": Term("completed with errors", "warn", "Some requests got an error."),
        "all_failed": Term("every request failed", "bad"),
        "failed": Term("rejected", "bad", "Its file is not valid, so nothing ran."),
        "expired": Term("expired", "warn", "Its completion window ended first."),
    },
    "attempt": {
        "in_progress": Term("running", "active"),
        "success": Term("finished", "", "It ran its requests. Each may be an answer or an error."),
        "worker_error": Term("worker error", "bad", "The worker failed, so the unit is run again."),
        "no_reply": Term("no reply", "warn", "Its deadline passed, or its machine stopped."),
        "not_needed": Term("not needed", "", "Its batch ended, or another attempt finished first."),
        "pending": Term("validating", "active", "The server is validating the worker's results."),
        "valid": Term("accepted", "good", "The results are well formed, and passed any audit."),
        "invalid": Term("rejected", "bad", "The results did not come from the release."),
        "inconclusive": Term("inconclusive", "warn", "The audit could not decide."),
    },
    "worker": {
        "working": Term("working", "good", "It is running a unit."),
        "idle": Term("idle", "active", "It is connected, and has no work."),
        "offline": Term("offline", "", "It has stopped contacting the server."),
        "revoked": Term("revoked", "bad", "Its API key was revoked."),
    },
    "suite": {
        "passed": Term("passed", "good"),
        "regressed": Term("regressed", "bad", "A check is outside its limit or its baseline."),
        "hung": Term("hung", "warn", "A case stopped making progress, or ran out of time."),
        "invalid": Term("invalid suite", "bad", "The suite's file or its inputs have a mistake."),
        "machine": Term("machine fault", "warn", "It could not run, so the model was not judged."),
        "queued": Term("queued", "active", "It starts once no other suite is running."),
        "running": Term("running", "active"),
    },
}

STAGES = {
    "baseline": "Measure the live release",
    "fetch": "Fetch the checkpoint",
    "package": "Convert and quantize",
    "store": "Store the artifact",
    "tune": "Benchmark the engines",
    "verify": "Fidelity check",
    "deploy": "Start a replica",
    "stress": "Latency check",
    "profile": "Throughput check",
    "promote": "Promotion",
}
TASKS = {
    "chat": "Chat",
    "completion": "Text completion",
    "entities": "Entity recognition",
    "classify": "Text classification",
    "classify_image": "Image classification",
    "rerank": "Reranking",
    "embed": "Embeddings",
    "tensor": "ONNX model",
    "flow": "Python flow",
}
PROMOTION = {"auto": "when checks pass", "manual": "manually", "arena": "by votes"}


def term(word: str, subject: str) -> Term:
    return TERMS[subject].get(word) or Term(word.replace("_", " "))


def stage_label(name: str) -> str:
    return STAGES.get(name) or f"{name.capitalize()} check"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if seconds >= 2 * 86_400:
        return f"{seconds // 86_400:.0f} days ago"
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit} ago"
    return "just now" if seconds < 10 else f"{int(seconds)} s ago"
