"""All that programs may rely on, a line each. Run as a program, it adds new lines to the file."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import typer
from pydantic import BaseModel

import modelyard
from modelyard.cli.app import app
from modelyard.client.arena import ArenaClient
from modelyard.client.batches import BatchClient
from modelyard.client.evals import EvalClient
from modelyard.client.inference import InferenceClient
from modelyard.client.regression import RegressionClient
from modelyard.core.errors import Code
from modelyard.core.settings import Settings
from modelyard.core.validation import keys_of
from modelyard.schemas.policy import Policy
from modelyard.schemas.suites import Suite
from modelyard.server.app import create_app

FILE = Path(__file__).with_name("promised.txt")
# A worker must be of its server's version, and a launch plan shows that version's workings.
UNPROMISED = re.compile(r"/api/work/|Launch$|Inputs$|ModelyardError\.")


def commands(group, prefix="modelyard"):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{prefix} {name}")
            continue
        needed = [each.metavar or each.opts[0] for each in command.params if each.required]
        yield f"command {prefix} {name} needs ({', '.join(needed)})"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for place, argument in enumerate(arguments, 1):
            yield f"command {prefix} {name} argument {place} {argument.metavar}"
        for option in (each for each in command.params if each not in arguments):
            yield from (f"command {prefix} {name} {flag}" for flag in option.opts)


def routes():
    parts = SimpleNamespace(replica_manager=None, quotas=None, settings=Settings())
    document = create_app(parts, SimpleNamespace(version="0"), None, None).openapi()
    schemas, seen = document["components"]["schemas"], set()

    def fields(node):
        """Of every schema that it leads to."""
        for name in set(re.findall(r"#/components/schemas/([\w-]+)", str(node))) - seen:
            seen.add(name)
            if not UNPROMISED.search(name):
                members = schemas[name].get("properties") or schemas[name].get("enum", ())
                yield from (f"schema {name}.{member}" for member in members)
                yield from fields(schemas[name])

    for path, methods in document["paths"].items():
        for method, route in methods.items() if not UNPROMISED.search(path) else ():
            query = [each for each in route.get("parameters", ()) if each["in"] == "query"]
            needed = [each["name"] for each in query if each["required"]]
            yield f"route {method.upper()} {path} needs ({', '.join(needed)})"
            yield from (f"route {method.upper()} {path} ?{each['name']}" for each in query)
            yield from fields(route)


def python():
    exported = {name: getattr(modelyard, name) for name in modelyard.__all__}
    parts = {
        "Client.arena": ArenaClient,
        "Client.batches": BatchClient,
        "Client.evals": EvalClient,
        "Client.inference": InferenceClient,
        "Client.regression": RegressionClient,
    }
    for name, kind in (exported | parts).items():
        yield f"python {name}"
        if issubclass(kind, BaseModel):
            continue  # its fields are among the schemas
        for member, value in vars(kind).items():
            is_public = member[0] != "_" or (name, member) == ("Client", "__init__")
            if is_public and not UNPROMISED.search(full := f"{name}.{member}"):
                yield from _signature(full, value) if callable(value) else [f"python {full}"]


def _signature(name, function):
    _, *given = inspect.signature(function).parameters.values()
    named = [each for each in given if each.kind is not each.VAR_KEYWORD]
    yield f"python {name} needs ({', '.join(e.name for e in named if e.default is e.empty)})"
    for place, each in enumerate(given, 1):
        where = "keyword" if each.kind >= each.KEYWORD_ONLY else f"argument {place}"
        yield f"python {name} {where} {each.name}"


def offered():
    tables = {"spec": modelyard.Spec, "policy": Policy, "suite": Suite, "setting": Settings}
    return {
        *commands(typer.main.get_command(app)),
        *routes(),
        *python(),
        *(f"{name} {key}" for name, table in tables.items() for key, _ in keys_of(table)),
        *(f"error {code.text} {code.http_status} {code.exit_status}" for code in Code),
    }


def promised():
    return set(FILE.read_text().splitlines())


if __name__ == "__main__":
    FILE.touch()
    FILE.write_text("".join(f"{line}\n" for line in sorted(promised() | offered())))
