"""Recording, converting and caching demonstrations."""
