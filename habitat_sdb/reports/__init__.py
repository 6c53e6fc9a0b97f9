"""Tables and videos."""
