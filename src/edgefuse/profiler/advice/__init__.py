"""Changes to a program that are predicted to pay on this machine. `findings` calls each file's advisers."""
