"""The entry point of an OpenVINO replica."""

import argparse
import os
from functools import partial
from pathlib import Path

from modelyard.core.telemetry import NO_TELEMETRY
from modelyard.engines import replica_server
from modelyard.engines.decoding.server import DecodingServer
from modelyard.engines.openvino.kv_cache import blocks_needed
from modelyard.engines.openvino.support import TUNINGS, require_runnable
from modelyard.engines.vocabulary import Vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--draft-model", type=Path)
    parser.add_argument("--speculation", choices=("on", "off"), default="on")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--tuning", choices=TUNINGS, default="")
    for flag in ("--port", "--context", "--cache-tokens", "--threads"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()
    for file in filter(None, (args.model, args.draft_model)):
        require_runnable(file)

    os.environ.update(NO_TELEMETRY)  # Otherwise, importing OpenVINO sends telemetry.
    from modelyard.engines.openvino.engine_core import EngineCore
    from modelyard.engines.openvino.model_runner import ModelRunner
    from modelyard.engines.openvino.reader import Reader
    from modelyard.engines.openvino.speculation.draft_model import DraftModel
    from modelyard.engines.openvino.speculation.speculator import Speculator

    async def start() -> replica_server.Routes:
        num_blocks = blocks_needed(max(args.cache_tokens, args.context))
        runner = ModelRunner(args.model, args.tuning, num_blocks, args.threads)
        vocabulary = Vocabulary(args.model.parent, runner.vocab_size)
        draft_model = None
        if args.draft_model:
            reader = Reader(args.draft_model, args.context, args.threads, args.tuning)
            draft_model = DraftModel(reader, runner.vocab_size)
        speculator = Speculator(draft_model) if args.speculation == "on" else None
        make_loop = partial(EngineCore, runner, num_blocks, speculator)
        return DecodingServer(make_loop, vocabulary, args.context).routes

    replica_server.serve(start, args.host, args.port)


if __name__ == "__main__":
    main()
