"""An endpoint is a release that is ready to take requests. Each model kind has its own type."""

from modelyard.serving.encoder import BaseEncoderEndpoint
from modelyard.serving.flow import FlowEndpoint
from modelyard.serving.tensors import TensorEndpoint
from modelyard.serving.text_endpoint import TextEndpoint

Endpoint = TextEndpoint | BaseEncoderEndpoint | TensorEndpoint | FlowEndpoint
