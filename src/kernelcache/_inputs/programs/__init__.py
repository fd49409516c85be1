"""What the programs that a compile starts will read, told from their command lines."""
