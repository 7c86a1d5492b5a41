"""`opreg exec` puts this folder on `sys.path`, which multiprocessing hands to new interpreters."""
