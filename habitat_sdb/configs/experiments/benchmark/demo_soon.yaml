name: demo_soon
validation_splits: [val_unseen_instrs, val_unseen_house]
