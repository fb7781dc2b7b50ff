"""Tensors whose rows are spread over the workers, and what each torch function does with them."""
