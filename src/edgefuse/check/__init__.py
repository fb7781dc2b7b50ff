"""`edgefuse run --check`: runs the first steps of a script stock and patched, and compares them."""
