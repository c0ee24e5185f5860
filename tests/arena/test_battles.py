import csv
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from modelyard import Client, ModelyardError
from modelyard.arena.ratings import rank
from modelyard.arena.vote_files import read_votes
from tests.support import encoders
from tests.support.servers import HELLO, UNCHECKED, eventually, running


def test_a_battle_on_a_real_engine_is_blind_until_its_one_vote(yard, tiny, name):
    releases = yard.client.variants(tiny(), name, 2)
    voter = Client(yard.url, yard.client.create_key(name, "voter").key)
    headers = {"Authorization": f"Bearer {voter.api_key}"}

    blind = yard.http.post(
        "/api/arena/battles", json={"model": name, "messages": HELLO}, headers=headers
    )
    id = blind.json()["id"]
    again = yard.http.get(f"/api/arena/battles/{id}", headers=headers)

    def vote(_):
        try:
            return voter.arena.vote(id, "both_bad")
        except ModelyardError as error:
            return error.code

    with pytest.raises(ModelyardError, match="no battle"):
        yard.client.arena.vote(id, "left")  # with another key
    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(vote, range(4)))

    assert f"{name}:v" not in f"{blind.text}{blind.headers}{again.text}"
    assert outcomes.count("conflict") == 3
    (shown,) = (outcome for outcome in outcomes if outcome != "conflict")
    assert sorted([shown.left.release, shown.right.release]) == releases
    assert shown.left.content == blind.json()["left"]["content"]
    assert yard.client.arena.board(name).votes == 1
    assert next(key for key in yard.client.list_keys() if key.name == name).usage.requests == 1


def test_each_release_keeps_its_own_settings_and_comes_on_either_side(arena, tiny, name):
    arena.client.variants(tiny(), name, 2)

    battles = [arena.client.arena.battle(name, HELLO, max_tokens=100) for _ in range(30)]

    lengths = Counter(tuple(len(s.content.split()) for s in (b.left, b.right)) for b in battles)
    assert set(lengths) == {(4, 5), (5, 4)}


def test_a_battle_that_cannot_be_had_says_why(arena, tiny, name):
    (only,) = arena.client.variants(tiny(), name, 1)
    with pytest.raises(ModelyardError, match="does not have two deployed chat releases"):
        arena.client.arena.battle(name, HELLO)
    arena.client.variants(tiny(), name, 2)
    held = Client(arena.url, arena.client.create_key(name, "voter", models=["other"]).key)

    with pytest.raises(ModelyardError, match="must name two"):
        arena.client.arena.battle(name, HELLO, releases=(only, only))
    with pytest.raises(ModelyardError, match="no model named"):
        held.arena.battle(name, HELLO)
    with pytest.raises(ModelyardError, match="The prompt has"):
        arena.client.arena.battle(name, [{"role": "user", "content": "long " * 9000}])


def test_exports_hold_the_preferences_and_keep_text_as_text(arena, tiny, name, tmp_path):
    short, long = arena.client.variants(tiny(), name, 2)
    prompt = '=HYPERLINK("x");=1\u2028é\n"two"'
    arena.client.prefer(long, short, 3, prompt)
    arena.client.arena.vote(arena.client.arena.battle(name, HELLO).id, "tie")
    arena.client.arena.battle(name, HELLO)
    arena.client.arena.feedback(arena.ask(long).id, comment="@SUM(1)", outcomes={"gain": -2})

    pairs = [json.loads(line) for line in arena.run("arena", "export", name).stdout.splitlines()]
    for what in ("votes", "feedback"):
        arena.run("arena", "export", name, "--what", what, "-o", tmp_path / what)

    assert [pair["prompt"] for pair in pairs] == [[{"role": "user", "content": prompt}]] * 3
    assert {
        (len(p["chosen"][0]["content"].split()), len(p["rejected"][0]["content"].split()))
        for p in pairs
    } == {(5, 4)}
    votes, feedback = (
        list(csv.DictReader((tmp_path / what).open(encoding="utf-8-sig", newline="")))
        for what in ("votes", "feedback")
    )
    assert [row["prompt"] for row in votes] == [f"'{prompt}"] * 3 + ["Hello!"]
    assert {(row["value"], row["text"]) for row in feedback} == {("-2.0", ""), ("", "'@SUM(1)")}
    on_the_board = [entry.rating for entry in arena.client.arena.board(name).entries]
    assert rank(read_votes(tmp_path / "votes").tallies) == on_the_board


def test_deleted_conversations_are_gone_and_their_votes_stay(arena, tiny, name):
    arena.client.variants(tiny(), name, 2)
    api = arena.client.arena
    battles = [api.battle(name, HELLO, user=user) for user in ("ada", "ada", "bob", None)]
    for battle in battles[1:]:
        api.vote(battle.id, "left")

    def kept():
        return [bool(vote.conversation) for vote in api.votes(name)]

    assert api.forget(name, before=datetime(2020, 1, 1, tzinfo=UTC)).conversations == 0
    assert (api.forget(user="ada").conversations, kept()) == (2, [False, True, True])
    assert (api.forget(battle=battles[3].id).conversations, kept()) == (1, [False, True, False])
    assert arena.run("arena", "forget", name, "--json").json == {"conversations": 1, "comments": 0}
    assert api.board(name).votes == 3
    with pytest.raises(ModelyardError, match="no battle"):
        api.vote(battles[0].id, "left")
    with pytest.raises(ModelyardError, match="needs a filter"):
        api.forget()


def test_conversations_and_comments_expire_and_leave_no_trace_in_the_file(fake, tiny, tmp_path):
    with running(tmp_path, llama_server=fake.program) as yard:
        first, second = yard.client.variants(tiny(), "m", 2)
        yard.client.prefer(first, second, prompt="my secret question")
        yard.client.arena.feedback(yard.ask(first).id, thumb="up", comment="my secret remark")
    assert (tmp_path / "modelyard.db").read_bytes().count(b"my secret") == 2

    with running(tmp_path, llama_server=fake.program, conversation_days=1e-9) as yard:
        eventually(lambda: not next(yard.client.arena.votes()).conversation)
        board = yard.client.arena.board("m")

    assert (board.votes, board.comments, list(board.entries[0].feedback)) == (1, [], ["thumb"])
    assert not any(b"my secret" in file.read_bytes() for file in tmp_path.glob("modelyard.db*"))


def test_feedback_on_any_reply_shows_on_the_board_with_intervals(arena, tiny, name):
    (release,) = arena.client.variants(tiny(), name, 1)
    api = Client(arena.url, arena.client.create_key(name).key).arena
    streamed = next(iter(arena.ask(release, stream=True))).id
    completed = arena.http.post("/v1/completions", json={"model": release, "prompt": "Hi"})
    replies = [arena.ask(release).id, streamed, completed.headers["x-modelyard-reply"]]

    api.feedback(replies[0], thumb="down")
    for minutes, reply in enumerate(replies, 1):
        api.feedback(reply, thumb="up", outcomes={"solved": minutes > 1, "minutes": minutes})
    api.feedback(completed.json()["id"], thumb="down", comment="\x1b[31mToo curt.")

    assert {
        key: str(mean) for key, mean in arena.client.arena.board(name).entries[0].feedback.items()
    } == {
        "thumb": "67% (21% to 94%) of 3",
        "solved": "67% (21% to 94%) of 3",
        "minutes": "mean 2 (-0.4841 to 4.484), from 3 values",
    }
    printed = arena.run("arena", "board", name).stdout
    assert "67% (21% to 94%) of 3" in printed
    assert "\ufffd[31mToo curt." in printed
    assert "not a release of any model" in arena.run("arena", "board", "--anchor", "v1").stderr
    for wrong in ("chatcmpl-123", streamed[:-9] + "01"[streamed[-9] == "0"] + streamed[-8:]):
        with pytest.raises(ModelyardError, match="not a reply id"):
            api.feedback(wrong, thumb="up")
    with pytest.raises(ModelyardError, match="20 outcome names"):
        api.feedback(streamed, outcomes={f"order-{n}": 1 for n in range(19)})


@pytest.mark.slow
def test_a_screening_is_model_judged_kept_apart_and_orders_the_queue(arena, tiny, name, tmp_path):
    source = encoders.write(tmp_path / "reward", labels=["score"])
    reward = arena.client.release(source, name=f"{name}-reward", checks=UNCHECKED).model
    releases = arena.client.variants(tiny(), name, 4)
    arena.client.promote(releases[0])
    with pytest.raises(ModelyardError, match="no saved conversations"):
        arena.client.arena.screen(name, reward)
    prompts = [f"Question {n}" for n in range(5)]
    (tmp_path / "saved.txt").write_text("\n".join([*prompts, "long " * 9000]))

    screening = arena.run(
        "arena",
        "screen",
        name,
        "--reward",
        reward,
        "--conversations",
        tmp_path / "saved.txt",
        "--json",
    ).json

    def score(release, seed):
        reply = arena.ask(
            release,
            messages=[{"role": "user", "content": prompts[seed]}],
            seed=seed,
            max_tokens=None,
        )
        asked = {
            "model": reward,
            "query": prompts[seed],
            "documents": [reply.choices[0].message.content],
        }
        return arena.post("/v1/rerank", **asked)["results"][0]["relevance_score"]

    results = {each["release"]: each for each in screening["results"]}
    for release in releases[1:]:
        wins = sum(score(release, n) > score(releases[0], n) for n in range(5))
        assert (results[release]["win_rate"]["mean"], results[release]["failures"]) == (
            pytest.approx((wins + 0.5) / 6),
            1,
        )
    arena.client.set_policy(name, promotion="arena", arena={"max_challengers": 1})
    board = arena.client.arena.board(name)
    assert (board.votes, board.screening.model_judged, list(arena.client.arena.votes(name))) == (
        0,
        True,
        [],
    )
    assert [e.release for e in board.entries if e.trial] == [
        next(r for r in results if r != releases[0])
    ]
    assert "Model-judged" in arena.run("arena", "board", name).stdout
    arena.client.arena.battle(name, HELLO)
    assert arena.client.arena.screen(name, reward).conversations == 1
