"""The native interpreter of steps, its queues and its threads."""
