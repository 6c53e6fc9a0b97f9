# NavGPT-2 + SDB in the demo's houses, on a real language model. It downloads FlanT5-small.
defaults:
  - demo
  - override policy: navgpt2
  - _self_

policy:
  tokenizer: google/flan-t5-small
  language_model: google/flan-t5-small
  queries: 1
  prompt: "{instruction} {candidate}"
  candidate: ""
