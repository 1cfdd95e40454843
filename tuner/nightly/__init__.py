"""Unattended tuning from one TOML file: its config, its run and its export."""
