"""A checkpoint's tokenizer, chat template and end tokens."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.files import read_text
from modelyard.packaging.gguf.header import Header
from modelyard.packaging.gguf.pre_tokenizers import find_pre_tokenizer
from modelyard.packaging.tokenizer_config import named_templates, special_tokens
from modelyard.schemas.artifact import PROMPTING, TOKENIZER, Prompting
from modelyard.schemas.layout import CONFIG, TOOL_TEMPLATE

_SPACE = "▁"


def load_tokenizer(folder: Path) -> Tokenizer:
    """Load tokenizer.json or, if there is none, convert the checkpoint's slow tokenizer."""
    try:
        if (folder / TOKENIZER).exists():
            tokenizer = Tokenizer.from_file(str(folder / TOKENIZER))
        else:
            from transformers import AutoTokenizer  # slow to import, and rarely needed

            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            tokenizer = loaded.backend_tokenizer
    except Exception as error:  # both libraries raise plain Exception
        raise ModelyardError(
            Code.INVALID_CHECKPOINT,
            f"The checkpoint's tokenizer cannot be read: {str(error).strip().splitlines()[0]}",
            "Save it again with tokenizer.save_pretrained.",
        ) from None
    # Training can leave truncation and padding settings in the file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def tokenizer_from_gguf(header: Header) -> Tokenizer:
    """Build the tokenizer that llama.cpp would build from a GGUF file's vocabulary."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in header.fields.items()}
    tokens: list[str] = fields["tokens"]
    ids = {token: id for id, token in enumerate(tokens)}
    known = find_pre_tokenizer(fields.get("pre", "")) if fields["model"] == "gpt2" else None
    if known:
        merges = [tuple(merge.split(" ", 1)) for merge in fields["merges"]]
        tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=known.ignore_merges))
        tokenizer.pre_tokenizer = known.build()
        tokenizer.decoder = decoders.ByteLevel()
    else:
        scores = fields.get("scores") or [0.0] * len(tokens)
        tokenizer = _build_sentencepiece(ids, scores, fields.get("add_space_prefix", True))
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=type in special, normalized=False)
            for token, type in zip(tokens, fields.get("token_type", ()), strict=False)
            if type in (*special, TokenType.USER_DEFINED)
        ]
    )
    bos = fields.get("bos_token_id")
    if bos is not None and fields.get("add_bos_token", not known or known.ignore_merges):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["bos", "$A"],
            special_tokens=[{"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}],
        )
    return tokenizer


def _build_sentencepiece(ids: dict[str, int], scores: list[float], space_prefix: bool) -> Tokenizer:
    """Express SentencePiece as BPE: it merges the pair whose result has the highest score."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prepend = [normalizers.Prepend(_SPACE)] if space_prefix else []
    strip = [decoders.Strip(" ", 1, 0)] if space_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return tokenizer


def load_prompting(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> Prompting:
    """Collect the chat template and end tokens from every file that may define them."""

    def read_optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read_optional(CONFIG)
    tokenizer_config = read_optional("tokenizer_config.json")
    special = special_tokens(read_optional("special_tokens_map.json"))
    special |= special_tokens(tokenizer_config)
    eos_ids = [tokenizer.token_to_id(special["eos_token"])] if "eos_token" in special else []
    for source in (
        config,
        config.get("text_config") or {},
        read_optional("generation_config.json"),
    ):
        value = source.get("eos_token_id")
        eos_ids += value if isinstance(value, list) else [value]
    template = tokenizer_config.get("chat_template")
    template = template or read_optional("chat_template.json").get("chat_template")
    # As in transformers, template files replace all the templates in the config.
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / TOOL_TEMPLATE}
    templates = {name: read_text(path) for name, path in files.items() if path.exists()}
    templates = templates or named_templates(template)
    return Prompting(
        chat_template=templates.get("default") or None,
        tool_chat_template=templates.get("tool_use") or None,
        special_tokens=special,
        end_tokens=sorted({id for id in eos_ids if isinstance(id, int) and 0 <= id < vocab_size}),
    )


def save_prompting(folder: Path, tokenizer: Tokenizer, prompting: Prompting) -> None:
    """Write the files that the gateway needs to turn a request into token ids."""
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    # An artifact's digest covers this file, so a checkpoint with one template gets no extra key.
    unused = set() if prompting.tool_chat_template else {"tool_chat_template"}
    text = prompting.model_dump_json(indent=2, exclude=unused)
    (folder / PROMPTING).write_text(text, encoding="utf-8")
