"""The routes of a server, one family to a file. `app.py` lists those of HTTP."""
