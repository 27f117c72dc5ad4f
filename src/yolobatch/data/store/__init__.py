"""Dataset versions, the image store and the image cache shards."""
