"""Rehearsing a script on the virtual GPU.

`launch` and `supervisor` run outside the script. `startup`, `hooks`, `values` and `lookahead` run inside each
of its Python processes.
"""
