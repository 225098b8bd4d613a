"""A run, or any other command, across Kaggle's capped sessions. Importing it does not load torch.

On this machine, kinds.py drafts a job, render.py uploads it, and driver.py pushes its sessions. On Kaggle, bootstrap.py
fetches the code and hands over to session.py.
"""
