"""Special functions, by SciPy's names."""

__all__: list[str] = []
