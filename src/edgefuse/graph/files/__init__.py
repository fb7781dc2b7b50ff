"""The readers behind `read_graph`, which is in `reader.py`. None of them unpickles or executes anything."""
