"""The parts of `lerobot.LeRobotDataset`."""
