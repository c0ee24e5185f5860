"""The entry point of a transformers replica."""

import argparse
import os
from functools import partial
from pathlib import Path

from modelyard.core.interpreter import collect_garbage_rarely
from modelyard.core.telemetry import NO_TELEMETRY
from modelyard.engines import replica_server
from modelyard.engines.decoding.server import DecodingServer
from modelyard.engines.vocabulary import Vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--device", choices=("cpu", "cuda", "mps"), required=True)
    for flag in ("--port", "--context", "--threads", "--gpu-bytes"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()

    collect_garbage_rarely()
    os.environ.update(NO_TELEMETRY, HF_HUB_OFFLINE="1")  # Some models would fetch kernels.
    import torch
    import transformers

    from modelyard.engines.transformers.engine_core import TransformersLoop
    from modelyard.engines.transformers.loading import load_model
    from modelyard.engines.transformers.model_runner import TransformersRunner

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(args.threads)
    if args.device == "cuda":  # Stay within the budget, since other replicas share the GPU.
        _, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction(min(args.gpu_bytes / total, 1.0))

    async def start() -> replica_server.Routes:
        runner = TransformersRunner(load_model(args.model.parent, "auto"), args.device)
        vocabulary = Vocabulary(args.model.parent, runner.vocab_size)
        make_loop = partial(TransformersLoop, runner, args.context)
        return DecodingServer(make_loop, vocabulary, args.context).routes

    replica_server.serve(start, args.host, args.port)


if __name__ == "__main__":
    main()
