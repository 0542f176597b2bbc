"""Stores of past experience, held in fixed-size arrays."""
