"""Playing episodes to score, choose, record and watch policies."""
