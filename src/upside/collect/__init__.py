"""Turning a policy into experience, on compiled and on Python environments."""
