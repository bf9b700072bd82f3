"""Speed with and without fusion, measured from a client."""
