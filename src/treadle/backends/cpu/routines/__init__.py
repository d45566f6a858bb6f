"""The CPU's code for each routine."""
