"""The records, spaces and distributions that every other part is written in."""
