"""The few real operations, a family a file. Everything else is composed from them."""
