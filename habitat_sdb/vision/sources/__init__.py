"""Pictures come from meshes, by either renderer, or from skybox photographs."""
