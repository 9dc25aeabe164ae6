"""Root-finding, stable forms and small factorisations. Knows nothing of statistics."""
