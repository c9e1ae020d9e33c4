"""Data sets in the formats of other tools, read for import and written for export."""
