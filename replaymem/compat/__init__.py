"""The replaced modules, under their old names."""
