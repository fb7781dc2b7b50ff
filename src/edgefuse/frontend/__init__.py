"""The front end: torch calls in, a graph of the IR out. Lazy tensors and `freeze` both build with its rules."""
