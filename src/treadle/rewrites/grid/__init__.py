"""A body that runs on blocks of arrays, once for each point of a grid."""
