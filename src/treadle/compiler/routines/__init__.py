"""The stages that are hand-written algorithms."""
