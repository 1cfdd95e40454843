"""Describes which call vLLM and SGLang make for each layer of a model, and whose table it reads.

A server is a function from a layer to a route. `releases.RELEASES` lists the functions, with the
release that each was checked against by running that release's own code.
"""
