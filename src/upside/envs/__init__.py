"""Opening, checking and stepping environments."""
