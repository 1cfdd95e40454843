"""Unattended tuning from one TOML file: its config, its plan and its summary."""
