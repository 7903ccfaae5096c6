"""What `ReplayBuffer` and `ReplayMemory` are made of, around the engine."""
