"""Moves any running loop on by whole turns, as if they had run.

A turn goes from one moment in the loop's body to the same moment the next time round. `counters` finds the
integers that rise with each turn, `conditions` learns how the script branches on them, and `frames` reaches
them.
"""
