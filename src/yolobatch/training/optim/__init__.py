"""The optimizer step: SGD or Adam, Muon, and the exponential moving average (EMA) of the weights."""
