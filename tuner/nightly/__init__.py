"""Tunes unattended from one TOML file, and exports the result."""
