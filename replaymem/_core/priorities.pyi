MAX_MASS: float
