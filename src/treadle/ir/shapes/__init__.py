"""Sizes that are known only when a program runs."""
