"""Replicas on ONNX Runtime: for encoders, and for any ONNX model that a user brings."""
