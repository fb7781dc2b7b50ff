"""Settings, errors, stored files and the decision log. Imports neither torch nor LLVM."""
