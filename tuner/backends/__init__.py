"""Backends say how an op is computed.

Each is a package here. Its modules `<op>.py` and `<op>_*.py` list their families in `FAMILIES`,
and are imported only when that op is asked for.
"""
