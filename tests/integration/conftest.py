from support.dra_node import cluster, dra, make_dra  # noqa: F401
