"""Implements the CSV tables of winners: their rows, files, and rules for choosing between rows.

Each op has one table for each consumer, and each table has one row for each shape and card. Beside
a table, its history keeps the kernels that lost the row or gave a wrong result. `store.Tables` is
the only reader and writer, and `policy.settle` alone decides which record is the row.
"""
