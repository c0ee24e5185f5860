"""People who go on using a server whatever happens to it, and note what it has acknowledged."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
import openai

from modelyard import ModelyardError
from modelyard.schemas.batches import ENDED
from tests.support.batches import chats, submit
from tests.support.servers import HELLO, OFF, ROUNDED, UNCHECKED

LINES = 40
QUANTS = ("q8_0", "f16", "bf16", "f32", "q5_0", "q4_0")


class Users:
    """They chat, vote and run batches on the model `steady`, and keep releasing `churn`."""

    def __init__(self, yard, checkpoint, seed):
        self.releases, self.votes, self.batches = {}, {}, []
        self.ballots = {}  # every vote that was sent, acknowledged or not
        self.outcomes, self.told = Counter(), {}
        self._yard, self._checkpoint, self._seed = yard, checkpoint, seed

    @contextmanager
    def at_work(self):
        done = threading.Event()

        def keep_at(step):
            chance = random.Random(f"{self._seed} {step.__name__}")
            while not done.wait(0.2):
                try:
                    step(chance)
                    self.outcomes["ok"] += 1
                except (ModelyardError, openai.APIError) as error:
                    self.outcomes[code := error.code or "server_unreachable"] += 1
                    self.told[code] = error.message

        with ThreadPoolExecutor(5) as threads:
            steps = self.chat, self.vote, self.batch, self.release, self.misbehave
            running = [threads.submit(keep_at, step) for step in steps]
            try:
                yield
            finally:
                done.set()
                for each in running:
                    each.result()

    def chat(self, chance):
        assert self._yard.ask("steady").choices[0].finish_reason

    def misbehave(self, chance):
        """Send what once stalled the server. It must be refused, or served without harm."""
        time.sleep(1)
        schema = {"type": "object", "properties": {str(chance.random()): {"type": "null"}}}
        request = chance.choice(
            [
                {"messages": HELLO * 50_000},
                {"messages": [{"role": "user", "content": "word " * 500_000}]},
                {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
                {"n": 16, "logprobs": True, "top_logprobs": 20, "stream": True, "max_tokens": 8},
            ]
        )
        body = {"model": "steady", "messages": HELLO} | request
        with suppress(httpx2.TransportError):  # noqa: SIM117
            with self._yard.http.stream("POST", "/v1/chat/completions", json=body) as unread:
                assert unread.status_code in (200, 400, 429, 502, 503, 507), unread.read()

    def vote(self, chance):
        battle = self._yard.client.arena.battle("steady", HELLO)
        self.ballots[battle.id] = winner = chance.choice(["left", "right", "tie"])
        self._yard.client.arena.vote(battle.id, winner)
        self.votes[battle.id] = winner

    def batch(self, chance):
        client = self._yard.openai
        if not self.batches or client.batches.retrieve(self.batches[-1]).status in ENDED:
            self.batches.append(submit(client, chats("steady", LINES)))

    def release(self, chance):
        client = self._yard.client
        releases = self.releases and [client.show(id) for id in list(self.releases)[-3:]]
        if releases and not all(each.finished for each in releases):
            return
        if releases and releases[-1].status == "failed" and chance.random() < 0.7:
            client.retry(releases[-1].id)
            return
        for old in list(client.releases("churn", "deployed"))[1:] if releases else ():
            client.teardown(old.id)
        client.gc()  # so that there is something to package again
        quant, note = chance.choice(QUANTS), str(chance.random())
        checks = UNCHECKED | {"fidelity": {} if quant == "f32" else OFF}
        keys = {"name": "churn", "quant": quant, "note": note, "checks": checks}
        keys["calibration"] = ROUNDED
        self.releases[client.release(self._checkpoint, wait=False, **keys).id] = note
