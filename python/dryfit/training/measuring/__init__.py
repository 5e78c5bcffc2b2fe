"""For `measure`: running probes, choosing them, and leaving no trace."""
