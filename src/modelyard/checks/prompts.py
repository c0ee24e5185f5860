"""The prompts that checks use when the user gives none."""

import random
import secrets
from bisect import bisect_right

from modelyard.schemas.generation import Prompt
from modelyard.serving.text_endpoint import TextEndpoint

# Each works as a request to a chat model and as a prefix for a base model.
OPENINGS = (
    "Explain why the sky is blue during the day and red at sunset.",
    "Write a Python function that merges two sorted lists.",
    "Here is a short story about a lighthouse keeper who finds a letter.",
    "What is 17 times 23? Work it out step by step.",
    "Write a polite email asking a landlord to repair a leaking tap.",
    "List five things to pack for a week of hiking, and say why.",
    "Translate into French: The train leaves at seven tomorrow morning.",
    "Describe how a bill becomes a law in a parliamentary system.",
    "Give a recipe for a simple vegetable soup.",
    "Write an SQL query that finds the three best customers of each year.",
    "Compare renting a home with buying one.",
    "Write a poem of four lines about the first snow.",
    "¿Cuáles son las ventajas de aprender un segundo idioma?",
    "Summarize the causes of the Industrial Revolution.",
    "My laptop will not turn on. What should I try first?",
    "Return a JSON object that describes a book, with title, author and year.",
    "How do vaccines train the immune system?",
    "Two friends argue about whether a tomato is a fruit. Write their dialogue.",
    "Erkläre kurz, wie ein Regenbogen entsteht.",
    "A tank fills in 6 hours and drains in 9. How long does it take with both open?",
    "Suggest three names for a bakery, each with a slogan.",
    "What are the main differences between TCP and UDP?",
    "I feel nervous before job interviews. What can I do about it?",
    "Describe the view from a mountain top at dawn.",
)
_WHO = (
    "The baker",
    "A surveyor",
    "The pilot",
    "An archivist",
    "The nurse",
    "A beekeeper",
    "The mayor",
)
_DID = ("counted", "sold", "repaired", "painted", "ordered", "lost", "weighed", "shipped")
_WHAT = ("lanterns", "maps", "barrels", "violins", "ladders", "clocks", "carpets", "bicycles")
_WHERE = ("Lisbon", "Nairobi", "Osaka", "Quito", "Tallinn", "Perth", "Halifax", "Pune")
_WHEN = ("at dawn", "before the storm", "on market day", "in late spring", "after the festival")
_REPEAT = "Repeat the ledger from its start:"


def as_prompt(endpoint: TextEndpoint, text: str) -> Prompt:
    return [{"role": "user", "content": text}] if endpoint.task == "chat" else text


def short_prompts(endpoint: TextEndpoint) -> list[Prompt]:
    return [as_prompt(endpoint, text) for text in OPENINGS]


def ledger(count: int, seed: int) -> list[str]:
    """Generate at least `count` words of filler text, full of names, numbers and places."""
    rng = random.Random(seed)
    words = [f"{rng.randrange(10**6)}", "is", "this", "ledger's", "number."]
    while len(words) < count:
        who, did, what, where, when = map(rng.choice, (_WHO, _DID, _WHAT, _WHERE, _WHEN))
        words += f"{who} {did} {rng.randrange(2, 999)} {what} in {where} {when}.".split()
    return words


def long_prompt(endpoint: TextEndpoint, tokens: int, seed: int, task: str = _REPEAT) -> Prompt:
    """Return a prompt of nearly `tokens` tokens that shares no prefix with another seed's.

    By default it asks for its own beginning, so that the reply attends to distant positions.
    """
    words = ledger(tokens, seed)

    def truncated(count: int) -> Prompt:
        return as_prompt(endpoint, f"{' '.join(words[:count])}\n\n{task}")

    def length(count: int) -> int:
        return endpoint.length_of(truncated(count))

    return truncated(max(bisect_right(range(len(words)), tokens, key=length) - 1, 1))


def timed_prompt(endpoint: TextEndpoint, tokens: int) -> Prompt:
    """Return a new prompt that asks for no copy, to defeat prefix caching and prompt lookup."""
    return long_prompt(endpoint, tokens, secrets.randbits(64), "Now tell a story about the moon:")
