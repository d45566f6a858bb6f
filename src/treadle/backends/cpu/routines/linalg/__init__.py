"""The code of the factorisations."""
