"""What the compiler makes of a graph: tensors, the stages that write them, and schedules of those."""
