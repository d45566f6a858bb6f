"""From a graph to a schedule that any backend can run. `pipeline.draft_of` shows the order."""
