"""The CSV tables of winners: their rows, their files, and lookup in them."""
