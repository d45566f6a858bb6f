"""From each stored node to its stages."""
