"""OMMA's inside: `runner`, `chunks`, `step`, `dense` or `candidates`, and `policy`, in turn."""
