"""Houses that need no licence: the demo's, and stand-ins around real graphs."""
