"""Steps that train several child runs."""
