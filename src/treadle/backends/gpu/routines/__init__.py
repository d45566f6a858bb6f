"""The GPU's code for each routine."""
