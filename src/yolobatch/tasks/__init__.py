"""Head-specific behaviour: construction, loss, decoding and export layout. Does not import torch."""
