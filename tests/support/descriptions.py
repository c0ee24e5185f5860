"""Published descriptions of the APIs that we speak, as validators."""

from functools import cache, partial

import pytest
import yaml
from jsonschema import Draft202012Validator, ValidationError


@cache
def _components(file):
    def with_nulls(node):
        """The description still has OpenAPI 3.0's `nullable` in places."""
        if isinstance(node, list):
            return [with_nulls(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: with_nulls(value) for key, value in node.items()}
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    return with_nulls(yaml.load(file.read_bytes(), yaml.CSafeLoader)["components"])


def openai_schemas(outside_data):
    return _components(outside_data / "openai-openapi" / "openapi.yaml")["schemas"]


def _validate(file, reply, name):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components(file)}
    Draft202012Validator(schema).validate(reply)
    with pytest.raises(ValidationError):
        Draft202012Validator(schema).validate({})


@pytest.fixture
def conforms(outside_data):
    return partial(_validate, outside_data / "openai-openapi" / "openapi.yaml")


@pytest.fixture
def conforms_to_open_inference(outside_data):
    return partial(_validate, outside_data / "kserve" / "open_inference_rest.yaml")
