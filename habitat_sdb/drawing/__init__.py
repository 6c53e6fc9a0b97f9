"""Drawing an episode's frames: the view, the panorama, the map and text."""
