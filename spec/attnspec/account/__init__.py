"""Decide what to check in a target, and account for all of its code."""
