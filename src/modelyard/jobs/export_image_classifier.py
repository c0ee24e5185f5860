"""Export an image classifier to ONNX, in the work folder."""

from typing import Any

import torch

from modelyard.core.files import read_bytes
from modelyard.core.progress import Progress, keep_alive
from modelyard.core.text import json_object
from modelyard.jobs.export import save_encoder
from modelyard.jobs.export.graph import export_module
from modelyard.jobs.reference.encoder import load_encoder
from modelyard.jobs.specs import ExportImageClassifierJob, JobPaths, reset_packaged_folder
from modelyard.packaging.image_classifiers import find_preprocessing
from modelyard.packaging.sources.view import fetch
from modelyard.schemas.artifact import Contents
from modelyard.schemas.images import PREPROCESSING_FILE


class _Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values).logits


def run(job: ExportImageClassifierJob, paths: JobPaths, progress: Progress) -> Contents:
    folder = reset_packaged_folder(paths)
    source = fetch(job.checkpoint, paths.work, paths.open_store(), keep_alive(progress)).folder
    preprocessing = find_preprocessing(
        job.checkpoint.location,
        [file.name for file in job.checkpoint.files],
        lambda name: json_object(read_bytes(source / name), name),
    )
    progress(0.1, "loading")
    model = load_encoder(source, job.encoding)
    progress(0.3, "exporting")
    example = torch.zeros(2, 3, preprocessing.crop.height, preprocessing.crop.width)
    graph = export_module(
        _Logits(model), {"pixel_values": example}, {0: "images"}, model.config.model_type
    )
    progress(0.8, "writing")
    (folder / PREPROCESSING_FILE).write_text(preprocessing.model_dump_json(), encoding="utf-8")
    return save_encoder(folder, graph, job.encoding, "f32", model.num_parameters())
