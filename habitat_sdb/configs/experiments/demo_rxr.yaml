# The demo in English, Hindi and Telugu. It downloads a tokenizer.
defaults:
  - demo
  - override benchmark: demo_rxr
  - _self_

policy:
  tokenizer: google-bert/bert-base-multilingual-cased
train:
  expert: ndtw
