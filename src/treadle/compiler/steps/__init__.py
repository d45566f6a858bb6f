"""From a schedule to the steps that a backend runs."""
