"""Fits the cost model, which ranks candidate kernels, to measured tables. `tune fit` runs it.

`data` turns table rows into training data, `solve` defines the loss and minimises it, and `refit`
fits each kernel family and writes the model files.
"""
