# DUET on RxR in all three languages. No paper gives these settings.
defaults:
  - duet_r2r
  - override benchmark: rxr
  - _self_

policy:
  tokenizer: google-bert/bert-base-multilingual-cased
  bert: google-bert/bert-base-multilingual-cased
  max_tokens: 300
  max_steps: 28
train:
  expert: ndtw
  best_by: ndtw
