# Gated recurrent unit.
name: gru
