"""EnvDrop's speaker, and back-translation with it. They serve any policy."""
