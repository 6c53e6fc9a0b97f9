"""The vision-language model at work. Shapes: B episodes, X candidates of all, P prompt tokens, W its width."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from habitat_sdb.common.errors import UserError
from habitat_sdb.policies.navgpt.config import NavGptConfig
from habitat_sdb.policies.navgpt.pretrained import build_parts
from habitat_sdb.policies.navgpt.prompt import IMAGE, MARKER, Prompt, Prompter
from habitat_sdb.policies.tokenizer import InstructionTokenizer
from habitat_sdb.vision.encoders import feature_dtype

_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
_TOKENS_PER_PASS = 8192
_PICTURES_PER_PASS = 64


class PromptInput(NamedTuple):
    """One episode's input at one step."""

    instruction: str
    headings_deg: Sequence[float]
    pictures: Tensor  # a row for each candidate: pixels, the vision model's patch tokens, or a feature


def _fingerprint(tensor: Tensor) -> bytes:
    return hashlib.blake2b(tensor.cpu().contiguous().view(torch.uint8).numpy().data, digest_size=16).digest()


def _padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(list(rows), batch_first=True)
    length_B = torch.tensor([len(row) for row in rows], device=padded.device)
    return padded, torch.arange(padded.size(1), device=padded.device) < length_B[:, None]


class LanguageModel(nn.Module):
    """The vision model, the Q-Former and T5. Frozen parts' outputs are cached, and pretrained ones are not saved."""

    def __init__(self, config: NavGptConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        self._parts = build_parts(config, vocabulary_size, feature_width)
        self.bridge = self._parts.bridge
        self.untrained = None if config.blip or config.language_model else self._parts.t5
        self.width = self._parts.t5.config.d_model
        self.queries = self.bridge.queries.size(1)
        self._vocabulary_size = vocabulary_size
        self._trains_bridge = False
        self._cache: LRUCache[Hashable, Tensor] = LRUCache(config.cache_gb * 2**30, lambda tensor: tensor.nbytes)
        self._weights_cached_for: list[float] | None = None
        self._marker_W: Tensor | None = None
        self.register_load_state_dict_post_hook(LanguageModel._clear_cache_if_changed)
        self.requires_grad_(False).eval()

    def set_tokenizer(self, tokenizer: InstructionTokenizer) -> None:
        """Receives T5's tokenizer. The Q-Former shares it unless it comes with its own."""
        self.tokenizer = tokenizer
        self._prompter = Prompter(self.config, tokenizer, self.queries)
        own = self._parts.qformer_tokenizer
        self._qformer_tokenizer = tokenizer
        if own:
            self._qformer_tokenizer = InstructionTokenizer(dataclasses.replace(self.config, max_tokens=512), own)

    def unfreeze_bridge(self) -> None:
        """Lets the Q-Former and its projection learn, as they do in the first stage."""
        self._trains_bridge = True
        self.bridge.requires_grad_()

    def train(self, mode: bool = True) -> "LanguageModel":
        """Keeps the frozen parts in evaluation mode, although the reference leaves their dropout on."""
        if self._trains_bridge or self.training:
            super().train(False)
            self.bridge.train(mode and self._trains_bridge)
        return self

    @torch.no_grad()
    def states(self, prompt_inputs: Sequence[PromptInput]) -> tuple[list[Prompt], Tensor, Tensor]:
        """Returns the prompts, the T5 encoder's last states for them, (B, P, W), and those states' mask."""
        prompts = [self._prompter(step.instruction, step.headings_deg) for step in prompt_inputs]
        keys = [
            ("states", p.ids, s.instruction, _fingerprint(s.pictures))
            for p, s in zip(prompts, prompt_inputs, strict=True)
        ]

        def encode(rows: list[int]) -> list[Tensor]:
            inputs_BPW, mask_BP = self._input_embeddings(
                [prompt_inputs[row] for row in rows], [prompts[row] for row in rows]
            )
            states_BPW = self._parts.t5.encoder(inputs_embeds=inputs_BPW, attention_mask=mask_BP).last_hidden_state
            return [states[: len(prompts[row].ids)] for row, states in zip(rows, states_BPW, strict=True)]

        lengths = [len(prompt.ids) for prompt in prompts]
        with torch.autocast(self.bridge.queries.device.type, enabled=False):
            found = self._cached(
                keys, encode, max(_TOKENS_PER_PASS // max(lengths), 1), lengths, not self._trains_bridge
            )
        return prompts, *_padded(found)

    @torch.no_grad()
    def decode(self, states_BPW: Tensor, mask_BP: Tensor) -> list[str]:
        """Returns the thought that T5's decoder generates from each episode's states."""
        from transformers.modeling_outputs import BaseModelOutput

        t5 = self._on_device(self._parts.t5)
        config = self.config
        states: Any = states_BPW.to(t5.dtype)

        def generate(rows: list[int]) -> Tensor:
            return t5.generate(
                encoder_outputs=BaseModelOutput(last_hidden_state=states[rows]),
                attention_mask=mask_BP[rows],
                num_beams=config.beams,
                max_new_tokens=config.max_thought_tokens,
                repetition_penalty=config.repetition_penalty,
                do_sample=False,
                decoder_start_token_id=0,
                pad_token_id=0,
                eos_token_id=self._prompter.end_id,
            )

        keys = [("thought", _fingerprint(own[mask])) for own, mask in zip(states, mask_BP, strict=True)]
        return self.tokenizer.decode([ids.tolist() for ids in self._cached(keys, generate, 16)])

    def thought_loss(self, prompt_inputs: Sequence[PromptInput], thoughts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Returns the language-model loss of each token of the thoughts, and whether it was the likeliest."""
        inputs_BPW, mask_BP = self._input_embeddings(
            prompt_inputs, [self._prompter(s.instruction, s.headings_deg) for s in prompt_inputs]
        )
        rows = [[*self.tokenizer.pieces(text).ids, self._prompter.end_id] for text in thoughts]
        target_BL, real_BL = _padded([torch.tensor(row, device=mask_BP.device) for row in rows])
        previous_BL = F.pad(target_BL, (1, -1))
        logits = self._parts.t5(inputs_embeds=inputs_BPW, attention_mask=mask_BP, decoder_input_ids=previous_BL).logits
        logits_TV = logits[real_BL].float()
        target_T = target_BL[real_BL]
        return F.cross_entropy(logits_TV, target_T, reduction="none"), logits_TV.argmax(1) == target_T

    def _input_embeddings(
        self, prompt_inputs: Sequence[PromptInput], prompts: Sequence[Prompt]
    ) -> tuple[Tensor, Tensor]:
        words = self._on_device(self._parts.t5).shared
        if self._marker_W is None:
            self._marker_W = words.weight[: self._vocabulary_size].float().mean(0)
        ids_BP, mask_BP = _padded([torch.tensor(prompt.ids, device=words.weight.device) for prompt in prompts])
        inputs_BPW = torch.where(
            (ids_BP == MARKER)[..., None], self._marker_W.to(words.weight), words(ids_BP.clamp_min(0))
        )
        images = self._image_tokens(prompt_inputs)
        if images:
            inputs_BPW = inputs_BPW.masked_scatter((ids_BP == IMAGE)[..., None], torch.cat(images).to(inputs_BPW))
        return inputs_BPW, mask_BP

    def _image_tokens(self, prompt_inputs: Sequence[PromptInput]) -> list[Tensor]:
        """Returns the Q-Former's tokens for each candidate, (queries, W)."""
        texts = [step.instruction for step in prompt_inputs for _ in step.pictures]
        pictures = torch.cat([step.pictures for step in prompt_inputs])
        fingerprints = list(map(_fingerprint, pictures.cpu()))

        def bridge(rows: list[int]) -> Tensor:
            tokens_XPD = self._patch_tokens(pictures[rows], [fingerprints[row] for row in rows])
            return self.bridge(tokens_XPD, *self._qformer_tokenizer([texts[row] for row in rows], pictures.device))

        keys = [("bridged", *pair) for pair in zip(texts, fingerprints, strict=True)]
        size = _PICTURES_PER_PASS if self._parts.vision else 8 * _PICTURES_PER_PASS
        return self._cached(keys, bridge, size, list(map(len, texts)), not self._trains_bridge)

    def _patch_tokens(self, pictures: Tensor, fingerprints: Sequence[bytes]) -> Tensor:
        """Returns what the Q-Former attends to for each picture. A single feature counts as one token."""
        if not self._parts.vision:
            return pictures[:, None]
        if pictures.dim() == 3:
            width = self._parts.vision.config.hidden_size
            if pictures.size(2) != width:
                raise UserError(f"The stored tokens are {pictures.size(2)} wide, but policy.blip reads {width}.")
            return pictures
        keys = [("picture", fingerprint) for fingerprint in fingerprints]
        return torch.stack(self._cached(keys, lambda rows: self._encode_pixels(pictures[rows]), _PICTURES_PER_PASS))

    @torch.no_grad()
    def _encode_pixels(self, pixels_XHW3: Tensor) -> Tensor:
        vision = self._on_device(self._parts.vision)
        images = pixels_XHW3.permute(0, 3, 1, 2) / 255
        size = (vision.config.image_size, vision.config.image_size)
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bicubic", antialias=True)
        mean, std = (images.new_tensor(values)[:, None, None] for values in (_CLIP_MEAN, _CLIP_STD))
        return vision(((images - mean) / std).to(vision.dtype)).last_hidden_state

    def _on_device(self, frozen: Any) -> Any:
        device = self.bridge.queries.device
        if frozen is not self.untrained and (frozen.device, frozen.dtype) != (device, feature_dtype(device)):
            frozen.to(device, feature_dtype(device))
        return frozen

    def _cached(
        self,
        keys: Sequence[Hashable],
        work: Callable[[list[int]], Any],
        batch: int,
        lengths: Sequence[int] = (),
        keep: bool = True,
    ) -> list[Tensor]:
        """Returns the result for each key, from the cache or else from `work`, which takes a list of rows.

        `work` sees each new key once, in a batch with others of like length.
        """
        if self._weights_cached_for is None:
            self._weights_cached_for = self._weight_sums()
        found = {key: self._cache[key] for key in keys if keep and key in self._cache}
        new = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        new.sort(key=lambda row: lengths[row] if lengths else 0)
        for start in range(0, len(new), batch):
            rows = new[start : start + batch]
            for row, result in zip(rows, work(rows), strict=True):
                found[keys[row]] = result
                if keep and result.nbytes <= self._cache.maxsize:
                    with torch.inference_mode(False):
                        self._cache[keys[row]] = result.to("cpu", copy=True)
        return [found[key].to(self.bridge.queries.device) for key in keys]

    def _weight_sums(self) -> list[float]:
        return torch.stack([weight.detach().sum(dtype=torch.float64) for weight in self.parameters()]).tolist()

    def _clear_cache_if_changed(self, _: object) -> None:
        """Clears the cache only for new weights, since a federation loads the same ones for every client."""
        if self._weights_cached_for not in (None, self._weight_sums()):
            self._cache.clear()
            self._weights_cached_for = None
            self._marker_W = None
