"""Scoring models, packed or not."""
