"""Tensors whose rows are sharded over the workers, and what each torch function does with them."""
