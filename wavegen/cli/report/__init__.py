"""`wavegen report`: one HTML page about a kernel."""
