"""Turns shapes into table rows.

The driver is the command's own process. It chooses the GPUs (`gpus`), checks the shapes (`plan`),
deals them out (`scheduler`, `driver`), compiles (`building`), and is the only writer of the tables
and the journal (`recorder`, `journal`).

Each GPU has a `runner` process, in which each shape has a `race`. The race briefly times (screens)
the candidates that a `strategy` proposes, and then times the finalists in turn (the run-off).
`ruling` turns the result into changes to each consumer's table. The numbers that steer all this are
in `settings`.
"""
