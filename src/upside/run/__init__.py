"""Training, evaluating and using an agent."""
