"""Model kinds: all that differs between a generative model, an encoder, a flow and so on."""

from modelyard.core.settings import Settings
from modelyard.kinds.base import ModelKind
from modelyard.kinds.encoder import EncoderKind
from modelyard.kinds.external import ExternalKind
from modelyard.kinds.flow import FlowKind
from modelyard.kinds.generative import GenerativeKind
from modelyard.kinds.image_classifier import ImageClassifierKind
from modelyard.kinds.tensor import OnnxFileKind
from modelyard.packaging.inspection import SubmittedSource
from modelyard.packaging.sources import Sources
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.spec import Spec

# A source belongs to the first kind that recognizes it. The last takes whatever is left.
KINDS: dict[str, ModelKind] = {
    kind.name: kind
    for kind in (
        ExternalKind(),
        FlowKind(),
        OnnxFileKind(),
        ImageClassifierKind(),
        EncoderKind(),
        GenerativeKind(),
    )
}


def kind_of(inputs: Inputs) -> ModelKind:
    return KINDS[inputs.kind]


def inspect_source(spec: Spec, sources: Sources, settings: Settings) -> Inputs:
    """Find out what a spec's source is, from its configs and headers, and pin its files."""
    submitted = SubmittedSource(spec, sources)
    kind = next(kind for kind in KINDS.values() if kind.recognizes(submitted))
    return kind.inspect(submitted, settings)
