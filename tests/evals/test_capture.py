"""Captured traffic, its feedback and exports, and canaries that users dislike."""

import json
import random
from pathlib import Path

from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from modelyard.arena.canary_rule import thumbs_reason
from modelyard.client.eval_files import read_eval_file
from modelyard.storage.tables.arena import CaptureRow
from tests.support.servers import UNCHECKED, eventually, running


def ask(yard, name, text, **request):
    return yard.ask(name, messages=[{"role": "user", "content": text}], **request)


def test_nothing_is_captured_until_a_policy_says_so_and_forget_removes_it(release, yard, name):
    arena = yard.client.arena
    release("right", live=True)
    ask(yard, name, "Before")
    yard.client.set_policy(name, capture={"share": 1})

    reply = ask(yard, name, "Plain", user="ada")
    list(ask(yard, name, "Streamed", stream=True))
    ask(yard, name, "Private", extra_headers={"x-modelyard-capture": "off"})

    streamed, plain = arena.captures(name)
    assert [each.messages[0]["content"] for each in (streamed, plain)] == ["Streamed", "Plain"]
    assert plain.content == reply.choices[0].message.content
    assert arena.forget(user="ada").conversations == 1
    assert [each.number for each in arena.captures(name)] == [streamed.number]


def test_a_capture_outlasts_an_outage_of_the_database(release, yard, name):
    release("right", live=True)
    yard.client.set_policy(name, capture={"share": 1})
    failures = []

    def fail_once(*_):
        if not failures:
            failures.append(OperationalError("INSERT", {}, OSError("disk I/O error")))
            raise failures[0]

    event.listen(CaptureRow, "after_insert", fail_once)
    try:
        ask(yard, name, "During")
        eventually(lambda: failures)
    finally:
        event.remove(CaptureRow, "after_insert", fail_once)
    ask(yard, name, "After")

    asked = [each.messages[0]["content"] for each in yard.client.arena.captures(name)]
    assert asked == ["After", "During"]


def test_nothing_is_captured_when_conversations_may_not_be_stored(endpoint, tmp_path):
    with running(tmp_path, conversation_days=0, access_log=False) as yard:
        made = yard.client.release(endpoint[0], outside={"model": "right"}, checks=UNCHECKED)
        yard.client.set_policy("right", capture={"share": 1})
        ask(yard, made.id, "Hi")

        assert list(yard.client.arena.captures()) == []


def test_thumbs_turn_traffic_into_training_data_evals_and_comparisons(
    release, yard, name, tmp_path
):
    live, other = release("right", live=True), release("looping")
    yard.client.set_policy(name, capture={"share": 1})
    yard.client.arena.feedback(ask(yard, name, "Liked").id, thumb="up")
    yard.client.arena.feedback(ask(yard, name, "Disliked").id, thumb="down", comment="Too curt.")

    liked = yard.run("arena", "export", name, "--what", "sft", "--since", "2020-01-01").stdout
    later = yard.run("arena", "export", name, "--what", "sft", "--since", "2999-01-01").stdout
    yard.run("arena", "export", name, "--what", "eval", "-o", tmp_path / "eval.jsonl")
    compared = yard.run("compare", name, other.id, "--traffic", 5).stdout

    assert [m["content"] for m in json.loads(liked)["messages"]] == ["Liked", "On dekiL, I agree."]
    assert later == ""
    (case,) = read_eval_file(Path(tmp_path / "eval.jsonl")).cases
    assert (case.prompt[0]["content"], case.grader) == ("Disliked", "rubric")
    assert "Too curt." in case.expected
    assert all(text in compared for text in (live.id, "a man who is", "2 of 2 prompts"))
    assert len(list(yard.client.arena.captures(name))) == 2


def test_a_canary_with_significantly_worse_thumbs_is_rolled_back(release, yard, name):
    live, canary = release("right", live=True), release("wrong")
    yard.client.promote(canary.id, share=50)
    for _ in range(20):
        yard.client.arena.feedback(yard.ask(live.id).id, thumb="up")

    yard.client.arena.feedback(yard.ask(canary.id).id, thumb="down")
    assert yard.client.show(canary.id).canary
    for _ in range(3):
        yard.client.arena.feedback(yard.ask(canary.id).id, thumb="down")

    assert yard.client.model(name).live == [live.id]
    assert "thumbs were up, against 20 of 20" in yard.client.show(canary.id).history[-1].reason


def test_an_equal_canary_is_seldom_rolled_back_however_often_it_is_judged():
    rng = random.Random(0)

    def is_rolled_back(canary_rate):
        counts = [0, 0], [0, 0]
        for _ in range(400):
            for side, rate in zip(counts, (canary_rate, 0.8), strict=True):
                side[rng.random() > rate] += 1
            if thumbs_reason(*map(tuple, counts)):
                return True
        return False

    assert sum(is_rolled_back(0.8) for _ in range(200)) <= 10
    assert sum(is_rolled_back(0.55) for _ in range(200)) >= 190
