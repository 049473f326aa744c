"""`keras-eum serve`: an export behind HTTP, with its decisions in a database."""
