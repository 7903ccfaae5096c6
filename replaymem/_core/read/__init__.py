"""Reading in three stages: choose anchors, expand them to steps, gather their fields."""
