"""Turns shapes into table rows.

The driver is the command's own process. It chooses the GPUs (`gpus`), checks the shapes (`plan`),
deals them out (`scheduler`, `driver`), compiles (`building`), and is the only writer of the tables
and the journal (`recorder`, `journal`). Each GPU has a `runner` process. There a shape's `race`
screens the candidates that a `strategy` proposes and runs off the finalists, and `ruling` says what
that changes in each consumer's table. The numbers that steer all this are in `settings`.
"""
