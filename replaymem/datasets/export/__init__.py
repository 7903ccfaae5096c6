"""Writes the episodes of any buffer as a LeRobot dataset."""
