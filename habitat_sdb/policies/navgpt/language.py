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
    pictures: Tensor  # a row for each candidate: pixels, or a feature


def _fingerprint(tensor: Tensor) -> bytes:
    return hashlib.blake2b(tensor.cpu().contiguous().view(torch.uint8).numpy().data, digest_size=16).digest()


def _padded(rows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    padded = pad_sequence(list(rows), batch_first=True)
    length_B = torch.tensor([len(row) for row in rows], device=padded.device)
    return padded, torch.arange(padded.size(1), device=padded.device) < length_B[:, None]


class LanguageModel(nn.Module):
    """Pretrained frozen parts are not in its state. What any frozen part gave for an input is remembered."""

    def __init__(self, config: NavGptConfig, vocabulary_size: int, feature_width: int) -> None:
        super().__init__()
        self.config = config
        self._parts = build_parts(config, vocabulary_size, feature_width)
        self.bridge = self._parts.bridge
        self.untrained = None if config.blip or config.language_model else self._parts.t5
        self.width = self._parts.t5.config.d_model
        self.queries = self.bridge.queries.size(1)
        self._vocabulary_size = vocabulary_size
        self._learning = False
        self._cache: LRUCache[Hashable, Tensor] = LRUCache(config.cache_gb * 2**30, lambda tensor: tensor.nbytes)
        self._weights_cached_for: list[float] | None = None
        self._marker_W: Tensor | None = None
        self.register_load_state_dict_post_hook(LanguageModel._forget_if_changed)
        self.requires_grad_(False).eval()

    def set_tokenizer(self, tokenizer: InstructionTokenizer) -> None:
        self.tokenizer = tokenizer
        self._prompter = Prompter(self.config, tokenizer, self.queries)
        own = self._parts.qformer_tokenizer
        self._qformer_tokenizer = (
            InstructionTokenizer(dataclasses.replace(self.config, max_tokens=512), own) if own else tokenizer
        )

    def learn(self) -> None:
        """For the first stage."""
        self._learning = True
        self.bridge.requires_grad_()

    def train(self, mode: bool = True) -> "LanguageModel":
        """The reference leaves the frozen model's dropout on."""
        if self._learning or self.training:
            super().train(False)
            self.bridge.train(mode and self._learning)
        return self

    @torch.no_grad()
    def states(self, sights: Sequence[PromptInput]) -> tuple[list[Prompt], Tensor, Tensor]:
        """The prompts, and the encoder's last states (B, P, W) with their mask."""
        prompts = [self._prompter(sight.instruction, sight.headings_deg) for sight in sights]
        keys = [
            ("states", p.ids, s.instruction, _fingerprint(s.pictures)) for p, s in zip(prompts, sights, strict=True)
        ]

        def encode(rows: list[int]) -> list[Tensor]:
            inputs_BPW, mask_BP = self._inputs([sights[row] for row in rows], [prompts[row] for row in rows])
            states_BPW = self._parts.t5.encoder(inputs_embeds=inputs_BPW, attention_mask=mask_BP).last_hidden_state
            return [states[: len(prompts[row].ids)] for row, states in zip(rows, states_BPW, strict=True)]

        lengths = [len(prompt.ids) for prompt in prompts]
        with torch.autocast(self.bridge.queries.device.type, enabled=False):
            found = self._remembered(
                keys, encode, max(_TOKENS_PER_PASS // max(lengths), 1), lengths, not self._learning
            )
        return prompts, *_padded(found)

    @torch.no_grad()
    def decode(self, states_BPW: Tensor, mask_BP: Tensor) -> list[str]:
        from transformers.modeling_outputs import BaseModelOutput

        t5 = self._placed(self._parts.t5)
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
        return self.tokenizer.decode([ids.tolist() for ids in self._remembered(keys, generate, 16)])

    def teach(self, sights: Sequence[PromptInput], thoughts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Each token of the thoughts: its cross-entropy, and whether it was the likeliest."""
        inputs_BPW, mask_BP = self._inputs(sights, [self._prompter(s.instruction, s.headings_deg) for s in sights])
        rows = [[*self.tokenizer.pieces(text).ids, self._prompter.end_id] for text in thoughts]
        target_BL, real_BL = _padded([torch.tensor(row, device=mask_BP.device) for row in rows])
        previous_BL = F.pad(target_BL, (1, -1))
        logits = self._parts.t5(inputs_embeds=inputs_BPW, attention_mask=mask_BP, decoder_input_ids=previous_BL).logits
        logits_TV = logits[real_BL].float()
        target_T = target_BL[real_BL]
        return F.cross_entropy(logits_TV, target_T, reduction="none"), logits_TV.argmax(1) == target_T

    def _inputs(self, sights: Sequence[PromptInput], prompts: Sequence[Prompt]) -> tuple[Tensor, Tensor]:
        words = self._placed(self._parts.t5).shared
        if self._marker_W is None:
            self._marker_W = words.weight[: self._vocabulary_size].float().mean(0)
        ids_BP, mask_BP = _padded([torch.tensor(prompt.ids, device=words.weight.device) for prompt in prompts])
        inputs_BPW = torch.where(
            (ids_BP == MARKER)[..., None], self._marker_W.to(words.weight), words(ids_BP.clamp_min(0))
        )
        if seen := self._bridged(sights):
            inputs_BPW = inputs_BPW.masked_scatter((ids_BP == IMAGE)[..., None], torch.cat(seen).to(inputs_BPW))
        return inputs_BPW, mask_BP

    def _bridged(self, sights: Sequence[PromptInput]) -> list[Tensor]:
        """(queries, W) for each candidate."""
        texts = [sight.instruction for sight in sights for _ in sight.pictures]
        pictures = torch.cat([sight.pictures for sight in sights])
        prints = list(map(_fingerprint, pictures.cpu()))

        def bridge(rows: list[int]) -> Tensor:
            tokens_XPD = pictures[rows, None]
            if self._parts.vision:
                keys = [("picture", prints[row]) for row in rows]
                found = self._remembered(keys, lambda few: self._look(tokens_XPD[few, 0]), _PICTURES_PER_PASS)
                tokens_XPD = torch.stack(found)
            return self.bridge(tokens_XPD, *self._qformer_tokenizer([texts[row] for row in rows], pictures.device))

        keys = [("bridged", *pair) for pair in zip(texts, prints, strict=True)]
        size = _PICTURES_PER_PASS if self._parts.vision else 8 * _PICTURES_PER_PASS
        return self._remembered(keys, bridge, size, list(map(len, texts)), not self._learning)

    @torch.no_grad()
    def _look(self, pixels_XHW3: Tensor) -> Tensor:
        vision = self._placed(self._parts.vision)
        images = pixels_XHW3.permute(0, 3, 1, 2) / 255
        if images.shape[2:] != (size := (vision.config.image_size,) * 2):
            images = F.interpolate(images, size, mode="bicubic", antialias=True)
        mean, std = (images.new_tensor(values)[:, None, None] for values in (_CLIP_MEAN, _CLIP_STD))
        return vision(((images - mean) / std).to(vision.dtype)).last_hidden_state

    def _placed(self, frozen: Any) -> Any:
        device = self.bridge.queries.device
        if frozen is not self.untrained and (frozen.device, frozen.dtype) != (device, feature_dtype(device)):
            frozen.to(device, feature_dtype(device))
        return frozen

    def _remembered(
        self,
        keys: Sequence[Hashable],
        work: Callable[[list[int]], Any],
        batch: int,
        lengths: Sequence[int] = (),
        keep: bool = True,
    ) -> list[Tensor]:
        """`work` gives the results of some rows. It sees each new key once, beside others of like length."""
        if self._weights_cached_for is None:
            self._weights_cached_for = self._weights()
        found = {key: self._cache[key] for key in keys if keep and key in self._cache}
        new = list({key: row for row, key in enumerate(keys) if key not in found}.values())
        new.sort(key=lambda row: lengths[row] if lengths else 0)
        for rows in (new[start : start + batch] for start in range(0, len(new), batch)):
            for row, result in zip(rows, work(rows), strict=True):
                found[keys[row]] = result
                if keep and result.nbytes <= self._cache.maxsize:
                    with torch.inference_mode(False):
                        self._cache[keys[row]] = result.to("cpu", copy=True)
        return [found[key].to(self.bridge.queries.device) for key in keys]

    def _weights(self) -> list[float]:
        return torch.stack([weight.detach().sum(dtype=torch.float64) for weight in self.parameters()]).tolist()

    def _forget_if_changed(self, _: object) -> None:
        """A federation loads the same frozen weights again for every client."""
        if self._weights_cached_for not in (None, self._weights()):
            self._cache.clear()
            self._weights_cached_for = self._marker_W = None
