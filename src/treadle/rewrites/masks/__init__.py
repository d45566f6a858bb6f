"""Keeping stray NaN out of derivatives: where a selection has made one zero, no partial derivative can change that."""
