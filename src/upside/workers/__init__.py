"""Other processes that step environments or perform runs: here, or on a Ray cluster."""
