"""An agent that asks a language model at each step, on any OpenAI-compatible server. See docs/agents.md."""

import base64
import io
import math
import os
import re

import habitat
import requests
from PIL import Image
from requests.adapters import HTTPAdapter, Retry

MAX_HOPS = 15
RULES = (
    "You are walking through a house to follow an instruction. At each step, choose one numbered option. "
    "Reason in a sentence or two, then end with 'Action: N', where N is the option's number."
)


def bearing(target):
    degrees = round(math.degrees(target.heading))
    side = "ahead" if abs(degrees) <= 15 else f"{abs(degrees)} degrees {'right' if degrees > 0 else 'left'}"
    return side + (" and up" if target.elevation > 0.3 else " and down" if target.elevation < -0.3 else "")


def picture_part(rgb):
    jpeg = io.BytesIO()
    Image.fromarray(rgb).save(jpeg, "jpeg", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


class TextAgent(habitat.Agent):
    """The model is told each option's direction and distance. This agent needs no scenes."""

    def __init__(self):
        self.url = os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions"
        # These are sent with each request. They also keep one model's results apart from another's.
        self.settings = {"model": os.environ["OPENAI_MODEL"], "temperature": 0, "max_tokens": 200}
        self.session = requests.Session()
        self.session.headers["Authorization"] = f"Bearer {os.environ.get('OPENAI_API_KEY', 'none')}"
        retry = Retry(4, read=0, backoff_factor=1, status_forcelist=(429, 500, 502, 503), allowed_methods=["POST"])
        self.session.mount(self.url, HTTPAdapter(max_retries=retry))

    def reset(self):
        self.visited = set()
        self.moves = []

    def act(self, observations):
        if len(self.moves) == MAX_HOPS:
            return "stop"
        self.visited.add(observations["viewpoint_id"])
        options = {0: "Stop here."}
        for place in observations["candidates"]:
            again = ", where you have been" if place.viewpoint_id in self.visited else ""
            options[place.action] = f"Go {place.distance:.1f} m {bearing(place)}{again}."
        for seen in observations["objects"]:
            options[seen.action] = f"Stop, and name the {seen.name or 'object'} {bearing(seen)} as the target."
        situation = f"Instruction: {observations['instruction_text']}\nYour moves: {' '.join(self.moves) or 'none'}"

        answer = self.ask(self.prompt(f"{RULES}\n\n{situation}\nOptions:", options, observations))
        numbers = re.findall(r"(?i)action\W*(?:option\W*)?(\d+)", answer) or re.findall(r"^\W*(\d+)", answer)
        # An answer that names no option ends the episode, since asking again would give the same one.
        action = int(numbers[-1]) if numbers and int(numbers[-1]) in options else 0
        self.moves.append(options[action])
        return {"action": action, "thought": answer}

    def prompt(self, introduction, options, observations):
        return "\n".join([introduction, *(f"{action}. {text}" for action, text in options.items())])

    def ask(self, content):
        request = {**self.settings, "messages": [{"role": "user", "content": content}]}
        response = self.session.post(self.url, json=request, timeout=300)
        if not response.ok:
            raise RuntimeError(f"The server answered {response.status_code}: {response.text[:300]}")
        return response.json()["choices"][0]["message"]["content"] or ""


class PictureAgent(TextAgent):
    """The model also sees a picture toward each place that it could go to."""

    def prompt(self, introduction, options, observations):
        actions = [place.action for place in observations["candidates"]]
        pictures = dict(zip(actions, observations["candidate_rgb"], strict=True))
        parts = [{"type": "text", "text": introduction}]
        for action, text in options.items():
            parts.append({"type": "text", "text": f"\n{action}. {text}"})
            if action in pictures:
                parts.append(picture_part(pictures[action]))
        return parts
