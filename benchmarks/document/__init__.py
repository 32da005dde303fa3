"""Generates `docs/performance.md` and its charts from one benchmark run of one commit.

`sections.py` lists what is measured, `results.py` measures it, and `page.py` renders `performance.md.jinja`.
"""
