"""Makes the tables, kernels and scripts with which a server's AITER runs our winners."""
