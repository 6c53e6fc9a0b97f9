"""Turns scenes and skyboxes into each viewpoint's 36 views, and those into features."""
