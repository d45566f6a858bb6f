"""From a graph to a schedule that any backend can run. `schedule.draft_of` shows the order."""
