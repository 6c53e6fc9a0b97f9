"""EnvDrop (Tan et al., 2019): a recurrent follower."""
