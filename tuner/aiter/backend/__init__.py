"""AITER's public ops, raced as the incumbent that an export has to beat."""
