"""Implements the CSV tables of tuned kernels: their rows, their files, and the choice of a row.

Each op has one table for each consumer (a program that reads tables, such as AITER). A table has
one row for each shape and GPU model. A history file beside the table keeps the kernels that lost
the row or gave a wrong result. `store.Tables` reads and writes a results folder, and
`policy.settle` alone decides which of a shape's results is the row.
"""
