"""The plan of a run, and the processes that carry it out."""
