"""The code of the Fourier transforms."""
