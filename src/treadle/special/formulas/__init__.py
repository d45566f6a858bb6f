"""The special functions in the scalar language, so that one definition serves every backend and exporter."""
