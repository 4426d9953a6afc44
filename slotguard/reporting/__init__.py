"""External reporting: the journal, metrics, slot attributes and usage summaries."""
