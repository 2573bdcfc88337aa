"""From tables of readings to drift, bands and effects."""
