"""The languages in which a primitive says how its result is computed."""
