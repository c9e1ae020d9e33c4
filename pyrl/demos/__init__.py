"""Recording, converting, retracing, merging and caching demonstrations."""
