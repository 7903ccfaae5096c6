from typing import final

@final
class Region: ...
