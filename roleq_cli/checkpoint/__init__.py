"""Files: finding, reading and writing them, the format, and the four file jobs."""
