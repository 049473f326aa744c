"""OMMA's inside. A call goes down through `runner`, `step`, `dense` or `candidates`, `policy`."""
