"""`modelyard regress`, as a command."""

import json
import re
import sys
from xml.etree import ElementTree

import psutil
import pytest

from modelyard import ModelyardError
from modelyard.regression.plans import read_suite
from tests.support import checkpoints, encoders, graphs
from tests.support.mock_server import mock_server, plain_chat
from tests.support.servers import UNCHECKED, modelyard, processes_naming


@pytest.fixture
def regress(tmp_path):
    def run(text, *flags, home=tmp_path / "home", **options):
        (tmp_path / "nightly.toml").write_text(text)
        return modelyard("regress", tmp_path / "nightly.toml", *flags, home=home, **options)

    return run


def test_a_broken_layer_is_named_first_with_what_changed_in_every_report(regress, tmp_path):
    graphs.write(tmp_path)
    assert regress(graphs.CASE).returncode == 0
    graphs.write(tmp_path, broken="second")

    done = regress(
        graphs.CASE, "--junit", tmp_path / "junit.xml", "--markdown", tmp_path / "summary.md"
    )

    first, *rest = done.stdout.splitlines()
    assert (done.returncode, len(rest) < 12, done.stderr.count("Trying again")) == (1, True, 0)
    assert re.match(
        r"regressed  graph: the model regressed. fidelity: y: PCC .* diverges at second \(MatMul\)",
        first,
    )
    assert re.search(
        r"Changed since the last good run: artifact: sha256:.* to sha256:[^;]*\.$",
        done.stdout,
        re.M,
    )
    root = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert (
        root.get("tests"),
        root.get("failures"),
        root.find("*/testcase/failure").get("type"),
    ) == ("1", "1", "regressed")
    assert "| graph | fidelity | failed | y: PCC" in (tmp_path / "summary.md").read_text()


def test_a_list_of_answers_accepts_any_item_or_the_list_itself(regress, tmp_path):
    replies = "four", "['4', 'four']", "five"
    rows = [{"prompt": reply, "expected": ["4", "four"]} for reply in replies]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def echo(request):
        message = request.body["messages"][-1]
        return 200, {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}

    with mock_server(echo) as (url, _):
        suite = f"""
        [[case]]
        name = "a"
        url = "{url}/v1"
        model = "m"
        golden.file = "sums.jsonl"
        accuracy = {{ file = "sums.jsonl", min = 1 }}
        """
        (case,) = regress(suite, "--json").json["cases"]

    wrong = [[each["prompt"] for each in check["failing_prompts"]] for check in case["checks"]]
    assert wrong == [["five"], ["five"]]


@pytest.mark.slow
def test_golden_outputs_are_held_through_a_new_line_and_new_hardware(regress, tmp_path):
    said = {"content": "before"}
    reply = {"choices": [{"index": 0, "message": said, "finish_reason": "stop"}]}
    (prompts := tmp_path / "prompts.txt").write_text("One\nTwo\n")
    with mock_server(lambda request: (200, reply)) as (url, _):
        suite = f'[[case]]\nname = "a"\nurl = "{url}/v1"\nmodel = "m"\ngolden.file = "prompts.txt"'
        regress(suite, "--accept")
        file = tmp_path / "nightly.baselines.json"
        (kept,) = json.loads(file.read_text())["hardware"].values()
        file.write_text(json.dumps({"hardware": {"another kind": kept}}))
        prompts.write_text("New\nTwo\nOne\n")
        lacking = regress(suite, "--strict")
        said["content"] = "after"
        changed = regress(suite, "--junit", tmp_path / "new" / "junit.xml")

    assert (lacking.returncode, "no baseline for all of its golden" in lacking.stdout) == (2, True)
    assert (changed.returncode, "2 of 2 outputs changed" in changed.stdout) == (1, True)
    failure = ElementTree.parse(tmp_path / "new" / "junit.xml").find("*/testcase/failure")
    assert re.findall(r"At line (\d)", failure.text) == ["2", "3"]


def test_a_missing_file_is_told_before_any_work(regress):
    done = regress('[[case]]\nname = "a"\nsource = "./model"\ngolden = {file = "nowhere.txt"}')

    assert (done.returncode, bool(re.search("no file at .*nowhere.txt", done.stdout))) == (2, True)


@pytest.mark.slow
def test_a_checkpoint_is_held_to_its_accepted_baseline(regress, tmp_path):
    checkpoints.write("llama", tmp_path / "model", peaked=True)
    (tmp_path / "prompts.txt").write_text("Hello\nWhy?\n")
    suite = """
    [[case]]
    name = "bot"
    source = "./model"
    golden = { file = "prompts.txt", max_tokens = 8 }
    throughput = { tolerance = 50, input_tokens = 30, output_tokens = 4, clients = 2 }
    memory = {}
    """
    accepted = regress(suite, "--accept", "--json").json
    (kind,) = (baselines := json.loads((tmp_path / "nightly.baselines.json").read_text()))[
        "hardware"
    ]
    assert (
        accepted["accepted"],
        accepted["hardware"],
        accepted["cases"][0]["facts"]["engine"],
    ) == (["bot"], kind, "openvino")
    kept = baselines["hardware"][kind]["bot"]["checks"]
    kept["throughput"]["seconds"] = [1000 * each for each in kept["throughput"]["seconds"]]
    kept["memory"]["value"] /= 2
    kept["golden"]["outputs"][1] = "What it used to say"
    (tmp_path / "nightly.baselines.json").write_text(json.dumps(baselines))

    done = regress(suite)

    assert done.returncode == 1
    assert (
        "golden: 1 of 2 outputs changed. At line 2, 'What it used to say' became"
        in done.stdout.splitlines()[0]
    )
    assert re.search(
        r"memory: Peak memory \d+ MB, against \d+ MB: \d+% more, and 10% is allowed", done.stdout
    )
    assert "Much better than the baseline: bot throughput." in done.stdout
    assert json.loads((tmp_path / "nightly.baselines.json").read_text()) == baselines
    assert "the artifact, launch and software are unchanged" in " ".join(done.stdout.split())

    requantized = suite.replace("golden =", 'spec.quant = "f16"\n# golden =')
    throughput, _ = regress(requantized, "--json").json["cases"][0]["checks"]

    assert (throughput["method"], throughput["verdict"]) == ("paired", "passed")


@pytest.mark.slow
def test_releases_and_a_url_are_checked_for_accuracy_fidelity_and_time(
    regress, yard, tiny, name, tmp_path
):
    yard.client.release(tiny(), name=name, checks=UNCHECKED)
    yard.client.release(
        encoders.write(tmp_path / "classifier"), name=f"{name}-labels", checks=UNCHECKED
    )
    texts = ["Good.", "Bad, really", "So so", "What?"]
    labels = [
        each["label"]
        for each in yard.post("/v1/classify", model=f"{name}-labels", input=texts)["data"]
    ]
    labels[2] = "ba"["ab".index(labels[2])]
    (tmp_path / "labels.csv").write_text(
        "text;label\n" + "".join(f"{t};{n}\n" for t, n in zip(texts, labels, strict=True))
    )
    (tmp_path / "yes.jsonl").write_text('{"question": "Is it?", "answer": "yes"}\n')

    with mock_server(plain_chat) as (url, sent):
        suite = f"""
        [[case]]
        name = "chat"
        release = "{name}"
        startup = {{}}
        fidelity = {{}}
        [[case]]
        name = "labels"
        release = "{name}-labels"
        accuracy = {{ file = "labels.csv", min = 0.7501 }}
        [[case]]
        name = "theirs"
        url = "{url}/v1"
        model = "m"
        key_variable = "THEIR_KEY"
        accuracy = {{ file = "yes.jsonl", match = "starts", min = 1 }}
        latency = {{ max_seconds = 30 }}
        """
        run = regress(suite, "--json", home=yard.home, env={"THEIR_KEY": "their-key"}).json

    verdicts = {
        case["name"]: [check["verdict"] for check in case["checks"]] for case in run["cases"]
    }
    assert verdicts == {
        "chat": ["measured", "passed"],
        "labels": ["failed"],
        "theirs": ["passed", "passed"],
    }, run
    assert "75% (3 of 4); the minimum is 75.01%. At line 4," in run["headline"]
    assert run["cases"][0]["checks"][0]["asks_for_baseline"]
    limits = [check["limit"] for case in run["cases"] for check in case["checks"]]
    assert limits == [None, 0.05, 0.7501, 1, 30]
    (failing,) = run["cases"][1]["checks"][0]["failing_prompts"]
    assert failing["note"].startswith("At line 4, the expected answer is")
    assert failing["note"] in yard.http.get("/ui/suites/nightly").text
    assert {request.headers["Authorization"] for request in sent} == {"Bearer their-key"}
    assert next(yard.client.regression.runs("nightly")).id == run["id"]


@pytest.mark.slow
def test_each_failure_has_its_class_and_only_the_machines_is_tried_again(
    regress, fake, tiny, tmp_path
):
    graphs.write(tmp_path)
    fake.behave(hold=1)
    with mock_server(lambda request: (503, {"error": {"message": "No GPU"}})) as (url, sent):
        suite = f"""
        setup = "'{sys.executable}' -c 'import time; time.sleep(999)' {tmp_path}/daemon &"
        cleanup = ["false", "touch cleaned"]
        [[case]]
        name = "silent"
        source = "{tiny()}"
        silence_seconds = 6
        latency = {{}}
        [[case]]
        name = "down"
        url = "{url}/v1"
        model = "m"
        latency = {{}}
        {graphs.CASE.replace("graph", "mistyped").replace("inputs.npz", "imputs.npz")}
        {graphs.CASE}
        """
        done = regress(
            suite,
            "--json",
            "--junit",
            tmp_path / "junit.xml",
            env={"MODELYARD_LLAMA_SERVER": fake.program},
        )

    cases = {case["name"]: case for case in done.json["cases"]}
    assert {name: (case["outcome"], case["tries"]) for name, case in cases.items()} == {
        "silent": ("hung", 1),
        "down": ("machine", 2),
        "mistyped": ("invalid", 1),
        "graph": ("passed", 1),
        "clean-up": ("machine", 1),
    }
    assert (done.returncode, len(sent), "answered 503: No GPU" in cases["down"]["cause"]) == (
        4,
        2,
        True,
    )
    assert done.json["headline"].startswith(
        "silent: it hung. It made no progress for 6 s, at: latency"
    )
    assert re.search(r"timings.py\", line \d+ in send_one", cases["silent"]["stacks"])
    assert "fake_engine.py" in cases["silent"]["stacks"]
    assert ((tmp_path / "cleaned").exists(), processes_naming(tmp_path)) == (True, [])
    errors = ElementTree.parse(tmp_path / "junit.xml").findall("*/testcase/error")
    assert [error.get("type") for error in errors] == ["hung", "machine", "invalid", "machine"]


@pytest.mark.slow
def test_a_case_that_keeps_busy_is_ended_at_its_limit_and_its_warnings_are_folded(
    regress, fake, tiny, tmp_path
):
    noisy = tmp_path / "llama-server"
    noisy.write_text(
        f'#!/bin/sh\nfor n in $(seq 3000); do echo "warning: slot $n is slow"; done\n'
        f'exec {fake.program} "$@"\n'
    )
    noisy.chmod(0o755)
    fake.behave(token_delay=0.05)
    suite = f'[[case]]\nname = "busy"\nsource = "{tiny()}"\nlimit_seconds = 10\nlatency = {{}}\n'

    done = regress(suite, "--logs", tmp_path / "logs", env={"MODELYARD_LLAMA_SERVER": noisy})

    assert (done.returncode, "It ran past its limit of 10 s" in done.stdout) == (4, True)
    assert [line for line in done.stdout.splitlines() if "slot" in line] == [
        "warning: slot 1 is slow (3,000 times)"
    ]
    assert (tmp_path / "logs" / "busy.log").read_text().count("is slow") == 3000
    assert not psutil.pid_exists(fake.events("requests")[0]["pid"])


def test_a_failed_set_up_is_the_machines_fault_and_runs_no_case(regress):
    done = regress('setup = ["echo no route >&2; exit 7", "touch never"]' + graphs.CASE, "--json")

    assert (done.returncode, [case["name"] for case in done.json["cases"]]) == (3, ["set-up"])
    assert done.json["headline"].endswith("ended with status 7. no route")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "'case' is missing"),
        ('[case]\nname = "a"', r"Write \[\[case\]\]"),
        ('[[case]]\nname = "a"\nrelease = "m"', "In the case a: It needs a check"),
        ('[[case]]\nname = "a"\nrelease = "m"\nlatancy = {}', "Did you mean 'latency'"),
        (
            '[[case]]\nname = "a"\nsource = "a/b"\nspec = {qant = "f16"}\nlatency = {}',
            "Did you mean 'quant'",
        ),
        (
            '[[case]]\nname = "a"\nurl = "http://h/v1"\nmodel = "m"\nmemory = {}',
            "cannot be measured at a url",
        ),
        (graphs.CASE * 2, "Two cases are named graph"),
    ],
)
def test_a_wrong_suite_is_refused_before_anything_runs(text, said, tmp_path):
    (tmp_path / "suite.toml").write_text(text, "utf-16")

    with pytest.raises(ModelyardError, match=said):
        read_suite(tmp_path / "suite.toml")
