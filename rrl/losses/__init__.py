"""Pure functions of tensors. Each checks its shapes, since a silent broadcast still trains."""
