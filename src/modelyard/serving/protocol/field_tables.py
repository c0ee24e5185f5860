"""The fields of OpenAI, vLLM and llama.cpp that a route does not read, and what is done with each.

A neutral value is one that turns the feature off. The reference page is generated from this.
"""

from modelyard.serving.protocol.fields import FieldTable, Harmless, Refused


def _each(names: str, rule: Harmless | Refused) -> FieldTable:
    return dict.fromkeys(names.split(), rule)


CACHE_HINT = Harmless("Prefix caching is automatic.")
COPIED = Harmless("A client copied it from an earlier reply.")
FROM_REPLY = Harmless("It describes an earlier reply, and the model does not read it.")
TEXT_ONLY = Refused("Send only text.")
FUNCTIONS_ONLY = Refused("Use a tool of type function.")
_USE_TOOLS = "Use 'tools' and 'tool_choice'."
_OTHER_SAMPLER = "Use the sampling parameters that are supported, such as 'top_p' and 'min_p'."
_PARSED = "Replies are parsed as the release's chat template implies."
_TEMPLATE = Refused("Release the model with generation.chat_template.")
_RENDER = "/v1/chat/completions/render gives a chat's prompt and token ids."

_EVERY_ROUTE: FieldTable = {
    **_each("request_id session_id", Harmless("It only labels the request.")),
    "priority": Harmless("It only affects scheduling."),
    "cache_salt": Refused("The prefix cache is shared by a release's callers."),
    "chat_template": _TEMPLATE,
    **_each("mm_processor_kwargs media_io_kwargs", Refused(neutral=({},))),
}

GENERATION: FieldTable = {
    **_EVERY_ROUTE,
    **_each("cache_prompt n_cache_reuse id_slot", CACHE_HINT),
    **_each(
        "stream_interval sse_ping_interval backend_sampling speculative.n_max speculative.n_min "
        "speculative.p_min speculative.type t_max_prompt_ms",
        Harmless("It only affects speed or pacing."),
    ),
    **_each(
        "verbose timings_per_token return_progress response_fields",
        Harmless("It only adds or removes diagnostics."),
    ),
    **_each("n_keep n_discard", Harmless("The context is never shifted.")),
    **_each(
        "truncation_side length_penalty early_stopping xtc_threshold dynatemp_exponent dry_base "
        "dry_allowed_length dry_penalty_last_n dry_sequence_breakers mirostat_tau mirostat_eta "
        "adaptive_decay routed_experts_prompt_start mm_payload return_mm_kwargs "
        "spaces_between_special_tokens",
        Harmless("It only tunes a feature that is refused."),
    ),
    # Sampling
    "use_beam_search": Refused("Use 'n'.", (False,)),
    "n_cmpl": Refused("Use 'n'.", (1,)),
    **_each("mirostat xtc_probability dynatemp_range", Refused(_OTHER_SAMPLER, (0,))),
    **_each("typical_p tfs_z", Refused(_OTHER_SAMPLER, (1,))),
    "top_n_sigma": Refused(_OTHER_SAMPLER, (-1, 0)),
    "adaptive_target": Refused(_OTHER_SAMPLER, (-1,)),
    "min_keep": Refused(_OTHER_SAMPLER, (0, 1)),
    "samplers": Refused("The order of the samplers is fixed."),
    "dry_multiplier": Refused("Use 'repetition_penalty'.", (0,)),
    "repeat_last_n": Refused("Penalties count the whole context.", (-1,)),
    "repetition_detection": Refused("Use 'repetition_penalty'.", ({},)),
    "allowed_token_ids": Refused("Use 'guided_choice' or 'logit_bias'."),
    "bad_words": Refused("Use 'logit_bias'.", ([],)),
    "watermarking": Refused(neutral=(False,)),
    "lora": Refused("Release the adapter as a model.", ([],)),
    # Where a reply ends
    "stop_token_ids": Refused("Use 'stop'. The model's end tokens always end a reply.", ([],)),
    "min_tokens": Refused("Use 'ignore_eos' with 'max_tokens'.", (0,)),
    "n_indent": Refused("Use 'stop'.", (0,)),
    "t_max_predict_ms": Refused("Use 'max_tokens', or close the stream.", (-1, 0)),
    **_each(  # A chat declares these, and so honours them.
        "thinking_token_budget thinking_budget_tokens reasoning_budget_tokens",
        Refused("Call /v1/chat/completions.", (-1,)),
    ),
    **_each(
        "reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags "
        "reasoning_budget_message",
        Refused(_PARSED, ("",)),
    ),
    "reasoning_control": Refused("Use 'thinking_token_budget'.", (False,)),
    "truncate_prompt_tokens": Refused("Release the model with generation.truncate."),
    # What a reply holds
    "include_stop_str_in_output": Refused(neutral=(False,)),
    "skip_special_tokens": Refused(neutral=(True,)),
    "preserved_tokens": Refused(neutral=([],)),
    "prompt_logprobs": Refused("Call /v1/completions with 'echo' and 'logprobs'."),
    "logprob_token_ids": Refused("Use 'logprobs'.", ([],)),
    "n_probs": Refused("Use 'logprobs'.", (0,)),
    "post_sampling_probs": Refused("Log probabilities are the model's own.", (False,)),
    **_each("return_tokens return_tokens_as_token_ids", Refused(neutral=(False,))),
    **_each("return_token_ids return_token_offsets", Refused(_RENDER, (False,))),
    **_each("chat_format chat_parser generation_prompt", Refused(_PARSED)),
    "reasoning_format": Refused(_PARSED, ("auto", "deepseek")),
    "parse_tool_calls": Refused(_PARSED, (True,)),
    **_each("kv_transfer_params ec_transfer_params vllm_xargs", Refused(neutral=({},))),
}

CHAT: FieldTable = {
    **_each("metadata safety_identifier", Harmless("It only labels the request.")),
    **_each("prompt_cache_key prompt_cache_retention prompt_cache_options", CACHE_HINT),
    "service_tier": Harmless("It only affects scheduling."),
    "prediction": Harmless("It only affects speed or pacing."),
    "store": Harmless("The reply is the same, though it cannot be fetched again."),
    "functions": Refused(_USE_TOOLS, ([],), in_openapi=True),
    "function_call": Refused(_USE_TOOLS, ("none", "auto")),
    "modalities": Refused("Replies are text.", (["text"],)),
    "audio": Refused("Replies are text."),
    "verbosity": Refused("Ask for it in the prompt.", ("medium",)),
    "web_search_options": Refused("Offer a search function in 'tools'."),
    "moderation": Refused("Call /v1/moderations."),
    "documents": Refused("Send them in 'chat_template_kwargs'.", ([],)),
    "include_reasoning": Refused("Use 'reasoning_effort', or skip 'reasoning_content'.", (True,)),
    "add_special_tokens": Refused("The chat template adds them.", (False,)),
    "echo": Refused(_RENDER, (False,)),
    "return_prompt_text": Refused(_RENDER, (False,)),
}

MESSAGE: FieldTable = {
    **_each("annotations parsed", COPIED),
    "audio": TEXT_ONLY,
    "function_call": Refused("Use 'tool_calls'."),
    "tools": Refused("Use the request's 'tools'.", ([],)),
    "task": Refused(),
}

CONTENT_PART: FieldTable = {
    **_each("prompt_cache_breakpoint cache_control", CACHE_HINT),
    **_each("image_url input_audio file audio_url video_url", TEXT_ONLY),
}

COMPLETION: FieldTable = {
    "suffix": Refused("Write fill-in-the-middle tokens in the prompt.", ("",), in_openapi=True),
    "prompt_embeds": Refused("Send text or token ids."),
    "add_special_tokens": Refused("Send token ids.", (True,)),
}

_CHECKPOINT_DECIDES = "The checkpoint's own settings decide."
_TRUNCATED = "A text is cut at the model's limit."

ENCODER: FieldTable = {
    **_EVERY_ROUTE,
    "messages": Refused("Send text."),
    "chat_template": Refused(_CHECKPOINT_DECIDES),
    "chat_template_kwargs": Refused(_CHECKPOINT_DECIDES, ({},)),
    **_each("add_generation_prompt continue_final_message", Refused(neutral=(False,))),
    **_each("add_special_tokens use_activation activation", Refused(_CHECKPOINT_DECIDES, (True,))),
    "padding": Refused(_CHECKPOINT_DECIDES, ("do_not_pad",)),
    "truncate_prompt_tokens": Refused(_TRUNCATED, (-1,)),
    "truncation_side": Refused(_TRUNCATED, ("right",)),
}

EMBEDDINGS: FieldTable = {
    "content": Refused("Use 'input'."),
    "normalize": Refused(_CHECKPOINT_DECIDES),
    "embd_normalize": Refused(_CHECKPOINT_DECIDES, (2,)),
    "embed_dtype": Refused("Embeddings are 32-bit floats.", ("float32",)),
    "endianness": Refused("Base64 is little-endian.", ("native", "little")),
}

RERANK: FieldTable = {
    "texts": Refused("Use 'documents'."),
    "return_text": Refused("Use 'return_documents'.", (False,)),
    "instruction": Refused("Use 'prompt_name', or put it in the query.", ("",)),
    **_each("max_tokens_per_query max_tokens_per_doc", Refused(_TRUNCATED, (0,))),
}
