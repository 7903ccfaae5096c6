"""Batches as tensors on a device, sent there whole or gathered there."""
