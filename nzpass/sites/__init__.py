"""One file for each operation that users write. A *site* is one call of such an operation."""
