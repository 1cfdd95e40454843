"""Presents a results folder as an HTML page or as Markdown."""
