"""EnvDrop (Tan et al., 2019): a recurrent follower, and the speaker that writes instructions for it."""
