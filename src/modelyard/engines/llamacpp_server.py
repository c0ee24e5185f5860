"""A llama.cpp replica: xllamacpp's embedded server, with the same options as `llama-server`."""

import argparse
import os
import sys
import threading

import xllamacpp

_LOG_LEVEL_WARN = 2


def list_devices() -> None:
    for device in xllamacpp.get_device_info():
        print(f"  {device['name']}: {device['description']} ({device['memory_total'] >> 20} MiB)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--host"):
        parser.add_argument(flag, required=True)
    for flag in ("--port", "--ctx-size", "--parallel", "--threads", "--n-gpu-layers"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--ctx-checkpoints", type=int, required=True)
    args = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path = args.model
    params.hostnames, params.port = [args.host], args.port
    params.api_keys = [os.environ["LLAMA_API_KEY"]]
    params.n_ctx, params.n_parallel, params.kv_unified = args.ctx_size, args.parallel, False
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = args.threads
    params.n_gpu_layers = args.n_gpu_layers
    params.n_ctx_checkpoints = args.ctx_checkpoints
    params.n_threads_http = 2 * args.parallel + 4  # Spare threads keep /health responsive.
    params.ui, params.offline, params.fit_params = False, True, False
    params.cache_ram_mib, params.swa_full = 0, True
    params.use_jinja, params.chat_template = False, "chatml"
    params.verbosity = _LOG_LEVEL_WARN

    server = xllamacpp.Server(params)
    print(f"Listening on {server.listening_address}", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    list_devices() if sys.argv[1:] == ["--list-devices"] else main()
