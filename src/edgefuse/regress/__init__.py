"""`edgefuse regress`: whether compile time changed, where, and why. Nothing here imports torch."""
