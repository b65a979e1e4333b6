"""The optimisation passes on the graph IR. `pipeline.py` lists them in order."""
