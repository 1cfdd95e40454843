"""Makes the tables, kernel lists and patches with which AITER runs our tuned kernels."""
