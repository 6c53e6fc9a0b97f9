import random

import habitat


class RandomAgent(habitat.Agent):
    def reset(self):
        self.hops = 0

    def act(self, observations):
        self.hops += 1
        return random.choice(observations["candidates"]).action if self.hops <= 5 else "stop"
