"""A buffer in PyTorch's own operations. Users find it in `replaymem.integrations.torch`."""

__all__: list[str] = []
