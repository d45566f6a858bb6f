"""The exceptions that Treadle raises, beside Python's own."""


class ShapeError(ValueError, TypeError):
    """Shapes do not fit an operation. NumPy raises ValueError for this, and JAX TypeError."""


class AxisError(ShapeError, IndexError):
    """An axis number is outside an array's rank."""


class DTypeError(TypeError, ValueError):
    """An operation does not accept an operand's dtype."""


class TraceError(TypeError, ValueError):
    """A traced array was read, or was used after its trace had ended."""


class CheckError(AssertionError, ValueError):
    """A `check` or an `assert_equal` failed."""


class GraphError(ValueError):
    """A graph breaks a rule of the IR."""


class MemoryBudgetError(MemoryError):
    """No plan that was found fits a memory budget. `smallest` is the least peak among them, in bytes."""

    def __init__(self, message: str, smallest: int = 0) -> None:
        super().__init__(message)
        self.smallest = smallest


class UnavailableError(RuntimeError):
    """A device, or the package that drives it, is missing."""
