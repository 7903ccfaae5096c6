"""The compiled engine. Nothing in here is public."""
