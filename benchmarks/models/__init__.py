"""Pretrained models in plain JAX, written for reading: no dots are fused by hand."""
