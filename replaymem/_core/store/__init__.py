"""What a ring holds, and the engine that guards it."""
