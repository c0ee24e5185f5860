"""Deploy: have a replica that has answered a warm-up request."""

from modelyard.domain.text import counted
from modelyard.pipeline.run import Run


async def deploy(run: Run) -> str:
    run.progress(0, "starting the engine")
    launch = (await run.endpoint()).launch
    return f"{launch.engine}, {counted(launch.slots, 'slot')} of {launch.context:,} tokens."
