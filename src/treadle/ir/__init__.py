"""The graph IR and the loop IR, which every other package builds on."""
