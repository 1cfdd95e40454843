"""The code that runs in the server's process, and stands in for its GPU and its compiled code."""
