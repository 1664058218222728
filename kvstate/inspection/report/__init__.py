"""The offline page. `assets` has its markup, style and scripts."""
