"""Attribution on the jobs that users have: see `__main__.py`."""
