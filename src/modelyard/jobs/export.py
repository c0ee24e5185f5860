"""Export an encoder to ONNX, with its pooling, as one graph from padded ids to outputs."""

import logging
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch

from modelyard.domain.artifact import PROMPTING, TOKENIZER, Contents
from modelyard.domain.encoding import ENCODING_FILE, Row
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.progress import Progress
from modelyard.engines.onnx.feed import feed
from modelyard.jobs.calibration import channel_peaks
from modelyard.jobs.encoder import load_encoder
from modelyard.jobs.orders import Export, Place, empty_packaged
from modelyard.jobs.served_encoder import Served
from modelyard.packaging.int8 import matrix_inputs, quantize_matrices
from modelyard.packaging.prompting import prompting_in
from modelyard.packaging.sources.view import fetch
from modelyard.packaging.tokenizer import tokenizer_in
from modelyard.storage.artifacts import ArtifactStore

GRAPH, WEIGHTS = "model.onnx", "model.onnx.data"


def run(order: Export, place: Place, progress: Progress) -> Contents:
    folder, encoding = empty_packaged(place), order.encoding
    view = fetch(order.checkpoint, place.work, ArtifactStore(place.store), lambda *_: None)
    progress(0.1, "loading")
    model, tokenizer = load_encoder(view.folder, encoding), tokenizer_in(view.folder)
    progress(0.3, "exporting")
    # Packing moves a sum's last bit with the text's place in the batch, and 8 bits magnify that.
    graph = _exported(Served(model, encoding, may_pack=order.quant != "int8").eval())
    progress(0.8, "writing")
    if order.quant == "int8":
        names = matrix_inputs(graph).keys()
        quantize_matrices(
            graph, channel_peaks(graph, names, tokenizer, encoding.max_tokens, place.work)
        )
    onnx.save(graph, folder / GRAPH, save_as_external_data=True, location=WEIGHTS)
    (folder / WEIGHTS).touch()
    tokenizer.save(str(folder / TOKENIZER), pretty=False)
    prompting = prompting_in(view.folder, tokenizer, tokenizer.get_vocab_size())
    _write(folder / PROMPTING, prompting.model_dump_json(indent=2))
    _write(folder / ENCODING_FILE, encoding.model_dump_json(indent=2))
    stored = sum((folder / name).stat().st_size for name in (GRAPH, WEIGHTS))
    return Contents(
        task=encoding.task,
        weights=GRAPH,
        quant=order.quant,
        bytes=stored,
        bits_per_weight=round(8 * stored / model.num_parameters(), 2),
    )


def _write(file: Path, text: str) -> None:
    file.write_text(text, encoding="utf-8")


def _exported(served: Served) -> Any:
    example = feed([Row([1] * length, [0] * length) for length in (7, 9)], 0, served.inputs)
    axes = [{0: "real"} if name == "real" else {0: "texts", 1: "tokens"} for name in served.inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                served,
                tuple(map(torch.from_numpy, example.values())),
                input_names=served.inputs,
                output_names=["output"],
                dynamic_shapes=(tuple(axes),),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelyardError(
            Code.UNSUPPORTED,
            f"torch cannot export this model to ONNX: {cause:.300}",
            "Export it yourself and release that file, or wrap it in a flow.",
        ) from None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # they hold paths of this machine
    return graph
