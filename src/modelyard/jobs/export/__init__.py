"""Export an encoder to ONNX, in the work folder."""

from pathlib import Path
from typing import Any

import onnx

from modelyard.core.progress import Progress, keep_alive
from modelyard.jobs.export.calibration import calibrate_channels
from modelyard.jobs.export.graph import export_graph
from modelyard.jobs.export.modules import keep_score_logits, load_layers, load_library_tokenizer
from modelyard.jobs.export.sensitivity import choose_sensitive, count_weights, measure_errors
from modelyard.jobs.reference.encoder import load_encoder, uses_token_types
from modelyard.jobs.specs import ExportJob, JobPaths, reset_packaged_folder
from modelyard.packaging.int8 import find_matmul_inputs, quantize_matrices
from modelyard.packaging.sources.view import fetch
from modelyard.packaging.tokenizer import load_prompting, load_tokenizer, save_prompting
from modelyard.schemas.artifact import Contents
from modelyard.schemas.encoding import ENCODING_FILE, Encoding

GRAPH_FILE, WEIGHTS_FILE = "model.onnx", "model.onnx.data"


def run(job: ExportJob, paths: JobPaths, progress: Progress) -> Contents:
    folder, encoding = reset_packaged_folder(paths), job.encoding
    view = fetch(job.checkpoint, paths.work, paths.open_store(), keep_alive(progress))
    progress(0.1, "loading")
    model = load_encoder(view.folder, encoding)
    tokenizer, token_types = load_tokenizer(view.folder), uses_token_types(model)
    if encoding.library:
        tokenizer, gives_types = load_library_tokenizer(view.folder, encoding)
        token_types &= gives_types
    if encoding.score_tokens:
        keep_score_logits(model, tokenizer, encoding.score_tokens)
    layers = load_layers(view.folder, encoding.layers)
    progress(0.3, "exporting")
    graph = export_graph(model, layers, encoding, token_types=token_types)
    progress(0.8, "writing")
    if job.quant == "int8":
        names = find_matmul_inputs(graph).keys()
        statistics = calibrate_channels(graph, names, tokenizer, encoding.max_tokens, paths.work)
        if encoding.rotates_int8:
            progress(0.85, "finding sensitive layers")
            errors = measure_errors(graph, statistics, tokenizer, encoding.max_tokens, paths.work)
            for name in choose_sensitive(errors, count_weights(graph)):
                del statistics[name]
        quantize_matrices(graph, statistics, rotate=encoding.rotates_int8)
    prompting = load_prompting(view.folder, tokenizer, tokenizer.get_vocab_size())
    save_prompting(folder, tokenizer, prompting)
    return save_encoder(folder, graph, encoding, job.quant, model.num_parameters())


def save_encoder(
    folder: Path, graph: Any, encoding: Encoding, quant: str, parameters: int
) -> Contents:
    onnx.save(graph, folder / GRAPH_FILE, save_as_external_data=True, location=WEIGHTS_FILE)
    (folder / WEIGHTS_FILE).touch()
    (folder / ENCODING_FILE).write_text(encoding.to_artifact_json(), encoding="utf-8")
    weight_bytes = sum((folder / name).stat().st_size for name in (GRAPH_FILE, WEIGHTS_FILE))
    return Contents(
        task=encoding.task,
        weights=GRAPH_FILE,
        quant=quant,
        bytes=weight_bytes,
        bits_per_weight=round(8 * weight_bytes / parameters, 2),
    )
