"""Hub sources, mostly through the CLI, since huggingface_hub reads its settings on import."""

import errno
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from modelyard.core.errors import Code, ModelyardError
from modelyard.packaging.sources.downloads import download, with_retries
from modelyard.packaging.sources.hub import find_on_hub
from modelyard.storage.checksums import Checksums
from tests.support.checkpoints import edit_json
from tests.support.fake_hub import hub_running
from tests.support.packaged import Packaged
from tests.support.servers import BRIEFLY, modelyard

UNCHECKED = ["--set", "checks.fidelity.enabled=false", "--set", "checks.stress.enabled=false"]
UNCHECKED += BRIEFLY
TOKEN = "hf_secretsecretsecret"


@pytest.fixture
def hub():
    with hub_running() as hub:
        yield hub


@pytest.fixture
def release(hub, tmp_path):
    def run(*arguments, **env):
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_CACHE": None,
            "HF_TOKEN": None,
        } | env
        return modelyard("release", *arguments, "--json", home=tmp_path / "home", env=env)

    return run


@pytest.mark.parametrize(
    ("cause", "offline", "code", "delays"),
    [
        (errno.ECONNRESET, False, Code.NETWORK_FAILED, [0.5, 1, 2, 4]),
        (errno.ECONNRESET, True, Code.NETWORK_FAILED, []),
        (errno.ENOSPC, False, Code.DOES_NOT_FIT, []),
    ],
)
def test_only_network_failures_are_retried_with_backoff(cause, offline, code, delays, monkeypatch):
    def fail():
        raise OSError(cause, "failed")

    slept = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=slept.append))
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: offline)

    with pytest.raises(ModelyardError) as failure:
        with_retries(fail, "owner/tiny")

    assert failure.value.is_a(code)
    assert slept == delays


@pytest.mark.slow
def test_a_hub_id_is_pinned_fetched_despite_faults_and_found_again_offline(
    hub, release, checkpoint
):
    for name in ("pytorch_model.bin", "optimizer.pt", "modeling.py", "README.md"):
        (checkpoint / name).write_text("not needed")
    first = hub.push("owner/tiny", checkpoint)
    edit_json(checkpoint / "config.json", model_type="broken")
    hub.push("owner/tiny", checkpoint)
    hub.faults["model.safetensors"] = 2

    done = release(f"owner/tiny@{first}", *UNCHECKED)

    assert (done.json["status"], done.json["commit"]) == ("deployed", first), done.stderr
    assert hub.faults["model.safetensors"] == 0
    assert [name for name in hub.downloads if not name.endswith((".json", ".jinja"))] == [
        "model.safetensors"
    ]
    assert (
        release(f"owner/tiny@{first}", *UNCHECKED, HF_HUB_OFFLINE=1).json["id"] == done.json["id"]
    )


@pytest.mark.slow
def test_a_gated_model_uses_the_servers_token_which_is_never_stored(
    hub, release, checkpoint, tmp_path
):
    hub.push("owner/gated", checkpoint)
    hub.tokens["owner/gated"] = TOKEN

    refused, done = release("owner/gated"), release("owner/gated", *UNCHECKED, HF_TOKEN=TOKEN)

    assert refused.returncode == 2
    assert "is gated" in refused.stderr
    assert "HF_TOKEN" in refused.stderr
    assert done.json["status"] == "deployed"
    assert TOKEN not in done.stdout + done.stderr
    assert not [
        path
        for path in tmp_path.rglob("*")
        if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


@pytest.mark.parametrize(
    ("source", "message"), [("owner/tinny", "no such model"), ("owner/tiny@v9", "no such revision")]
)
def test_a_typo_gives_a_one_line_error(source, message, hub, release, checkpoint):
    hub.push("owner/tiny", checkpoint)

    done = release(source)

    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert message in line


def test_a_model_that_cannot_fit_is_refused_before_the_weights_are_downloaded(
    hub, release, checkpoint
):
    edit_json(
        checkpoint / "config.json", hidden_size=8192, intermediate_size=28672, num_hidden_layers=80
    )
    hub.push("owner/huge", checkpoint)

    done = release("owner/huge", MODELYARD_MEMORY_GB=16)

    assert (done.returncode, done.json["error"]["code"]) == (3, "does_not_fit")
    assert "there is 16.0 GB" in done.stderr
    assert "model.safetensors" not in hub.downloads


@pytest.mark.slow
def test_a_gguf_file_is_picked_from_a_repository_and_reported_as_unverified(
    hub, release, tiny, tmp_path
):
    (files := tmp_path / "files").mkdir()
    for quant in ("q8_0", "q4_0"):
        shutil.copyfile(
            Packaged(tiny(), tmp_path, quant=quant).file, files / f"tiny.{quant.upper()}.gguf"
        )
    hub.push("owner/tiny-GGUF", files)

    done = release("owner/tiny-GGUF", "--quant", "q4_0", *BRIEFLY)

    assert (done.json["status"], done.json["artifact"]["quant"]) == ("deployed", "q4_0"), (
        done.stderr
    )
    assert hub.downloads == ["tiny.Q4_0.gguf"]
    assert done.json["checks"]["fidelity"]["verdict"] == "skipped"
    report = modelyard("show", done.json["id"], home=tmp_path / "home").stdout
    assert "Fidelity was not checked: there is no original" in report
    assert release("owner/tiny-GGUF/tiny.Q8_0.gguf", "--max-kl", "0.1").returncode == 2


@pytest.fixture
def find(hub, tmp_path, monkeypatch):
    """Resolve a hub id in this process, and download its files. The waits are in `find.slept`."""

    def find(id):
        source = find_on_hub(id, None, Checksums(tmp_path / "checksums"))
        for name in source.layout.names:
            download(source.location, source.commit, name)
        return source.pin()

    find.slept = []
    monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=find.slept.append))
    monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url).model_info)
    constants, template = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.utils._cache_manager.HF_HUB_CACHE", tmp_path / "cache")
    return find


def test_a_busy_hub_is_waited_for_and_only_the_same_branch_stands_in(hub, find, checkpoint):
    main = hub.push("owner/tiny", checkpoint)
    edit_json(checkpoint / "config.json", note="an experiment")
    other = hub.push("owner/tiny", checkpoint)
    hub.branches = {"main": main, "other": other}
    find("owner/tiny@other")

    hub.busy = 99
    with pytest.raises(ModelyardError, match=f"429.*owner/tiny@{other}"):
        find("owner/tiny")
    hub.busy, find.slept[:] = 1, []
    fresh, waits = find("owner/tiny"), list(find.slept)
    hub.busy = 99
    cached = find("owner/tiny")

    assert (fresh.commit, fresh.warning, waits) == (main, "", [7])
    assert cached.commit == main
    assert "may be out of date" in cached.warning


def test_a_cache_from_before_refs_were_recorded_still_stands_in(hub, find, checkpoint, tmp_path):
    commit = hub.push("owner/tiny", checkpoint)
    find("owner/tiny")
    shutil.rmtree(tmp_path / "cache" / "models--owner--tiny" / "refs")
    hub.busy = 99

    assert find("owner/tiny").commit == commit


@pytest.fixture
def cached_graph(hub, find):
    """A repository's `onnx/model.onnx`, which is in the cache while the hub is busy."""
    hub.commits["owner/tiny"] = {"a" * 40: {"onnx/model.onnx": b"a graph"}}
    pinned = find("owner/tiny/onnx/model.onnx")
    hub.busy = 99
    return pinned


def test_a_cached_file_in_a_subfolder_keeps_its_name(cached_graph, find):
    assert find("owner/tiny/onnx/model.onnx").files == cached_graph.files


@pytest.mark.usefixtures("cached_graph")
def test_only_the_repositorys_own_files_are_found_in_the_cache(tmp_path):
    (outside := tmp_path / "outside.onnx").write_bytes(b"another graph")

    with pytest.raises(ModelyardError) as refusal:
        find_on_hub(f"owner/tiny/{outside}", None, Checksums(tmp_path / "checksums"))

    assert refusal.value.is_a(Code.NETWORK_FAILED)
