"""The serving benchmarks' peer: an xllamacpp server. Arguments: FILE PORT CONFIGURATION [DRAFT]."""

import sys
import threading

import xllamacpp

from modelyard.core import machine

CONFIGURATIONS = ("KV cache per slot", "unified KV cache", "cache reuse")
# These keep llama.cpp's default slots. Each names its type of speculative decoding.
SINGLE_STREAM = {"default": "NONE", "n-gram": "NGRAM_SIMPLE", "draft model": "DRAFT_SIMPLE"}


def main(file: str, port: str, config: str, draft: str = "") -> None:
    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.port = file, ["127.0.0.1"], int(port)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = machine.cores()
    params.ui, params.offline, params.verbosity = False, True, 1
    if config in SINGLE_STREAM:
        name, drafter = f"COMMON_SPECULATIVE_TYPE_{SINGLE_STREAM[config]}", params.speculative.draft
        params.speculative.types, params.n_ctx = [xllamacpp.common_speculative_type[name]], 4096
        drafter.cpuparams.n_threads = drafter.cpuparams_batch.n_threads = machine.cores()
        drafter.mparams.path = draft
    else:
        params.n_parallel, params.n_threads_http = 16, 24
        params.kv_unified = config == "unified KV cache"
        params.n_ctx = 16 * 1280
        params.n_cache_reuse = 32 if config == "cache reuse" else 0
    server = xllamacpp.Server(params)
    print(server.listening_address)
    threading.Event().wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
