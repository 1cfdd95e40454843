"""Searches for the fastest kernel of each shape, and writes the winners to the tables.

The driver is the command's own process. It chooses the GPUs (`gpus`), checks the shapes (`plan`),
assigns the shapes to GPUs (`scheduler`, `driver`), compiles kernels (`building`), and is the only
writer of the tables and of the SQLite journal (`recorder`, `journal`).

Each GPU has a `runner` process, which runs a `race` to tune each shape. A race briefly times
(screens) the candidates that a `strategy` proposes, and then times the finalists in turn (the
run-off). `ruling` turns the result into table changes. `settings` has the search's parameters.
"""
