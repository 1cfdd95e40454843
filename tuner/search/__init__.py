"""From shapes to table rows.

The driver is the command's own process. It plans the run (`plan`), deals shapes to GPUs (`run`,
`driver`), compiles (`building`), and alone writes tables and the journal (`results`, `journal`).
Each GPU has a `runner` process, in which a shape's `race` screens the candidates that a `strategy`
proposes, and then runs off the finalists.
"""
