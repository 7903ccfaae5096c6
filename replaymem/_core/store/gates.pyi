from typing import final

@final
class Hold: ...

@final
class Gates: ...
