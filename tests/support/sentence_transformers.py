"""Tiny random models, saved by sentence-transformers itself."""

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support import checkpoints, encoders

PROMPTS = {"query": "Query: ", "document": "<|turn|>Passage: ", "topic": "The topic of "}
PAIR_TEMPLATE = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}\n{% endfor %}"
    "{% for m in messages if m.role == 'query' %}<|turn|>Q: {{ m.content }}\n{% endfor %}"
    "{% for m in messages if m.role == 'document' %}D: {{ m.content }}{% endfor %}"
    "<|end|>{% if add_generation_prompt %}{{ question }}{% endif %}"
)


def write_base(folder, kind="bert", head="", template=None, **config):
    encoders.write(folder, kind, head, labels=["score"], **config)
    (folder / "chat_template.jinja").unlink()
    checkpoints.edit_json(folder / "tokenizer_config.json", pad_token="<|end|>")
    if template:
        (folder / "chat_template.jinja").write_text(template)
    if kind == "bert":  # WordPiece, which closes a text with a special token and has token types.
        words = [*"abcdefghijklmnopqrstuvwxyzQPT0123456789"]
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "<|turn|>", ":", *words]
        vocabulary = {token: id for id, token in enumerate(tokens + [f"##{w}" for w in words])}
        assert len(vocabulary) <= checkpoints.VOCABULARY
        transformers.BertTokenizer(
            vocabulary, do_lower_case=False, extra_special_tokens=["<|turn|>"]
        ).save_pretrained(folder)
    return str(folder)


def write_embedder(folder):
    """Save an embedder that has every setting at once."""
    base = write_base(folder.with_name(f"{folder.name}-base"))
    model = SentenceTransformer(
        modules=[
            modules.Transformer(base, max_seq_length=48),
            modules.Pooling(64, ("mean", "cls", "max"), include_prompt=False),
            modules.Dense(192, 32),
            modules.Normalize(),
            modules.Dense(32, 24, False, torch.nn.GELU(), use_residual=True),
            modules.Dropout(),
            modules.LayerNorm(24),
            modules.Normalize(),
        ],
        prompts=dict(PROMPTS),
        default_prompt_name="topic",
        truncate_dim=16,
    )
    model.save(str(folder), create_model_card=False)
    return folder


def write_cross_encoder(folder, **options):
    base = write_base(folder.with_name(f"{folder.name}-base"), head="ForSequenceClassification")
    CrossEncoder(base, **options).save(str(folder), create_model_card=False)
    return folder
