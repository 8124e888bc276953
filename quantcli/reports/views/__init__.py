"""One view for each section of a report: a record in, blocks out."""
