"""Layers, encoders and the heads that algorithms put on them."""
