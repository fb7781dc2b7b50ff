"""Changes that the machine profile predicts to pay, one kind a file."""
