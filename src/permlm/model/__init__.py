"""The mathematics, in plain PyTorch. docs/method.md gives an order in which to read it.

Tensor names end in their shape:

    B rows         T tokens       P targets      M memory length    L layers
    Q queries      K keys         R distances    V vocabulary
    D model width  N heads        H head width   F feed-forward width

A mask is True where something is visible or real.
"""
