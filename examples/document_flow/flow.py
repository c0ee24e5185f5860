"""Splits a document into sentences, and gives each one's entities and sentiment."""

import asyncio
import re
from typing import Any

from modelyard import Models

SENTENCE = re.compile(r"\S.*?(?:[.!?]+(?=\s)|$)", re.DOTALL)


async def flow(request: Any, models: Models) -> dict[str, Any]:
    if not isinstance(request, dict) or not isinstance(request.get("text"), str):
        raise ValueError('Send {"text": "..."}.')
    sentences = list(SENTENCE.finditer(request["text"].rstrip()))
    texts = [sentence[0] for sentence in sentences]
    tagged, moods = await asyncio.gather(
        models.entities("tagger", texts), models.classify("sentiment", texts)
    )
    return {
        "sentences": [
            {
                "text": sentence[0],
                "sentiment": mood["label"],
                "entities": [in_document(entity, sentence.start()) for entity in entities],
            }
            for sentence, entities, mood in zip(sentences, tagged, moods, strict=True)
        ]
    }


def in_document(entity: dict[str, Any], offset: int) -> dict[str, Any]:
    return entity | {"start": entity["start"] + offset, "end": entity["end"] + offset}
