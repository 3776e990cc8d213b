"""The tuned CPU loops, compiled by numba. Importing any of them imports numba."""
