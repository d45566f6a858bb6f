"""The operating system, for Python (`host`) and for generated code (`native`). No other package names one."""
