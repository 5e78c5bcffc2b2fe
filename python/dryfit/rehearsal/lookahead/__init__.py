"""Reads on through a script's DataLoaders, and skips the steps whose batches can show nothing new.

`batches` knows what a loader yields, and `loops` moves a running loop on by whole steps. A `course` joins
them for one pass over the data, `itinerary` decides when enough has been seen, and `guide` is what the hooks
call.
"""
