import importlib.util

# Embree and the mesh readers come with the maniskill2 extra.
collect_ignore_glob = [] if importlib.util.find_spec("embreex") else ["test_*.py"]
