"""Self-contained HTML pages and CSV tables, made from plain data."""
