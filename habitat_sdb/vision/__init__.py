"""From scenes to cube faces to 36 views to features."""
