"""The operating system, for Python and for generated code. No other package names anything particular to POSIX."""
