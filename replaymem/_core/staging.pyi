from typing import final

@final
class Episode: ...
