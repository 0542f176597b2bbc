"""Many runs: seeds, comparisons and tuning, here or on a Ray cluster."""
