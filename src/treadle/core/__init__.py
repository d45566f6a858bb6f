"""`Array` and `Ref`, and the evaluation of what they record."""
