"""The graph language and the loop language, which every other package speaks."""
