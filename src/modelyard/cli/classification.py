"""The body of the `classify` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from modelyard.cli.connection import Connection
from modelyard.cli.output import print_json, say
from modelyard.client.datasets.images import read_image
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.images import BadImageError
from modelyard.schemas.tasks import CLASSIFYING, ROUTES, Task


def classify(ref: str, inputs: Sequence[str], top: int, as_json: bool) -> None:
    """Send one request for each input, so that no number of images is too large for a body."""
    results = []
    with Connection() as connection:
        release, task = connection.client.serving(ref)
        if task not in CLASSIFYING:
            path = ROUTES[cast(Task, task)].format(model=ref)
            message = f"{release} is not a classifier: its task is {task}."
            raise ModelyardError(Code.UNSUPPORTED, message, f"Call it at {path}.")
        for given in inputs:
            name = given.encode(errors="replace").decode()
            content = _image_url(given) if task == "classify_image" else name
            try:
                (item,) = connection.client.inference.classify(release, [content])
            except ModelyardError as error:
                raise ModelyardError(
                    error.code, f"{name:.200}: {error.message}", error.hint
                ) from None
            results.append(_top_scores(name, item, top))
            if not as_json:
                _print(results[-1])
    if as_json:
        print_json({"release": release, "results": results})


def _image_url(path: str) -> str:
    try:
        return read_image(path, Path())
    except BadImageError as error:
        raise ModelyardError(
            Code.INVALID_FILE, f"{path:.200} {error.problem}.", error.hint
        ) from None


def _top_scores(name: str, item: dict[str, Any], top: int) -> dict[str, Any]:
    scores = dict(sorted(item["scores"].items(), key=lambda pair: -pair[1])[:top])
    return {"input": name} | {key: item[key] for key in item if key != "index"} | {"scores": scores}


def _print(result: dict[str, Any]) -> None:
    say(f"{result['input']:.200}{' (truncated)' if result.get('truncated') else ''}")
    for label, score in result["scores"].items():
        say(f"  {score:.3f}  {label}")
