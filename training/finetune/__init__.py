"""Pretrained backbones and their adapters."""
