"""Tables, kernels and scripts that make a served AITER run our winners."""
