# DUET's pretraining on REVERIE at the paper's size, from LXMERT and with its speaker's episodes.
defaults:
  - duet_pretrain_r2r
  - override benchmark: reverie
  - _self_

benchmark:
  mix:
    generated:
      split: REVERIE_speaker_aug_enc.jsonl
train:
  batch_size: 32
  validate_every: 4000
