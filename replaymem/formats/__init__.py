"""The reader of cartpole++'s event logs."""

__all__: list[str] = []
