"""`splash-tune check`: every kernel and feature against plain attention, on the attached device.

`cases.py` lists the calls, `runner.py` deals them to worker processes, and `device.py` runs one there.
"""
