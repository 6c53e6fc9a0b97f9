"""Running a policy: its step as pure functions, compiling them, and recording its decisions."""
