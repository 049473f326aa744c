"""What a utility is worth on counts, and which decisions its prices call for."""
