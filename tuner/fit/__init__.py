"""Fits the cost model, which ranks candidates, to measured tables."""
