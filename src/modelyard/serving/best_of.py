"""Best-of-N: selecting among sampled replies with a reward model."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import Delta, Message, Scored
from modelyard.serving.encoder import EncoderEndpoint

FindReward = Callable[[str], Awaitable[EncoderEndpoint]]


@contextmanager
def reward_errors(reward: str) -> Iterator[None]:
    """Re-raise any failure to score as an error that names the reward model."""
    try:
        yield
    except ModelyardError as error:
        raise ModelyardError(
            Code.OVERLOADED if error.is_a(Code.OVERLOADED) else Code.UNAVAILABLE,
            f"The reward model {reward} cannot score, so no reply was chosen. {error.message}",
            "Try again, or redeploy the reward model.",
        ) from None


async def select_best(
    reward: EncoderEndpoint, chat: list[Message], replies: list[Delta], n: int
) -> list[Delta]:
    """Return the `n` best replies, best first.

    The first also carries every candidate's score, and the token count of the discarded replies.
    """
    texts = [r.text + "".join(call.name + call.arguments for call in r.calls) for r in replies]
    scores = [float(score[0]) for score in (await reward.score(chat, texts)).items]
    ranked = sorted(replies, key=lambda reply: -scores[reply.index])
    ranked[0].candidates = [Scored(texts[reply.index], scores[reply.index]) for reply in ranked]
    ranked[0].count += sum(reply.count for reply in ranked[n:])
    ranked[0].reasoning_count += sum(reply.reasoning_count for reply in ranked[n:])
    for index, reply in enumerate(ranked):
        reply.index = index
    return ranked[:n]
