"""What vLLM and SGLang do with each layer of a model: the call, and whose table it reads.

A server is a function from a layer to a route. `releases.RELEASES` lists the functions, with the
release that each was checked against by running that release's own code.
"""
