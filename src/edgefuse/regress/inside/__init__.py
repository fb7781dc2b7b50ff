"""What runs in the interpreter under test, which may hold another edgefuse or none.

It is loaded by path, so its modules import only each other, by relative name, and the standard library.
"""
