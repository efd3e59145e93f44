"""The CPU benchmarks. Each module generates the table of docs/speed.md that is marked with its name.

A module defines `generate_rows(context)`, and `PACKAGES`, whose versions are printed below the table.
"""
