"""Videos of episodes: what the agent saw, weighed and did."""
