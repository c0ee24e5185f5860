"""The rules that docs/architecture.md states about the code."""

import ast
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import modelyard
from modelyard.storage.tables.releases import ReleaseRow

SOURCE = Path(modelyard.__file__).parent
ROOT = Path(__file__).parents[1]
MODULES = {
    str(file.relative_to(SOURCE)): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")
}


def places(is_match, outside):
    return [
        f"{name}:{node.lineno}"
        for name, tree in MODULES.items()
        for node in ast.walk(tree)
        if not name.startswith(outside) and is_match(node)
    ]


def compares_with(*values):
    def is_match(node):
        if not isinstance(node, ast.Compare):
            return False
        leaves = (leaf for side in node.comparators for leaf in ast.walk(side))
        return any(getattr(leaf, "value", getattr(leaf, "id", None)) in values for leaf in leaves)

    return is_match


def calls_isinstance_with(*classes):
    def is_match(node):
        is_isinstance = isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance"
        return is_isinstance and bool(
            set(re.findall(r"\w+", ast.unparse(node.args[1]))) & {*classes}
        )

    return is_match


@pytest.mark.parametrize(
    ("is_match", "owners"),
    [
        (compares_with("local", "kubernetes"), ("targets/",)),
        (
            calls_isinstance_with("LocalEnvironment", "KubernetesEnvironment", "LocalTarget"),
            ("targets/",),
        ),
        (compares_with("outside", "external", "EXTERNAL_ENGINE"), ("kinds/",)),
        (calls_isinstance_with("ExternalEndpoint", "ExternalKind"), ("kinds/",)),
        (compares_with("vllm", "safetensors"), ("engines/", "packaging/")),
        (calls_isinstance_with("Safetensors", "Gguf", "Vllm"), ("engines/", "packaging/")),
    ],
    ids=["target", "target class", "kind", "kind class", "format", "format class"],
)
def test_only_its_own_package_asks_which_target_kind_or_format_it_has(is_match, owners):
    assert places(is_match, outside=owners) == []


def test_only_the_named_transitions_change_a_releases_state():
    state = {"needs_replica", "cleared", "live", "benched", "swapping", "swap", "race", "manifest"}
    assert state <= set(vars(ReleaseRow))

    def assigns_state(node):
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        return is_assigned and node.attr in state and ast.unparse(node.value) != "self"

    assert places(assigns_state, outside=("pipeline/transitions.py",)) == []


def test_the_server_and_the_packaging_job_start_without_slow_libraries():
    code = "import sys, modelyard.server.process, modelyard.jobs.package; print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"ml_dtypes", "onnx", "openvino", "scipy", "torch", "transformers"} & set(loaded)


def test_no_public_class_name_is_defined_twice():
    names = Counter(
        node.name
        for tree in MODULES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )

    assert [name for name, count in names.items() if count > 1] == []


def test_every_file_and_registry_that_the_architecture_page_names_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", page)
    registries = re.findall(r"`(_?[A-Z_]+)` in `([\w/]+\.py)`", page)

    assert [
        path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())
    ] == []
    assert len(registries) >= 6
    for name, path in registries:
        file = SOURCE / path if (SOURCE / path).exists() else ROOT / path
        assert re.search(rf"^{name}\b.*=", file.read_text(), re.MULTILINE), (name, path)
