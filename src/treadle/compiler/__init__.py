"""From a graph to a schedule that any backend can run. `schedule.compile_graph` shows the order."""
