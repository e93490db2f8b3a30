"""The steps of one job, which `driver.py` takes in order."""
