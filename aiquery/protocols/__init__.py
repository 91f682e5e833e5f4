"""Wire formats, one a file. Building a request and reading a reply are pure functions."""
