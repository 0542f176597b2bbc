"""Reading the state of users' objects and modules, to see what changes and what differs."""
