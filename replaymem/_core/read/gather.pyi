from typing import final

MAX_THREADS: int

@final
class Gather: ...

def resize_pool(threads: int) -> int: ...
