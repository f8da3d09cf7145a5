"""The parts of a block. Each owns its forward pass, its gradient, its transpose, its constant and its sizes.

Every forward pass does transformers' operations in transformers' order. Pythia's scores reach 1e5, so a
change in the last bit of a query moves its attention in the third digit.

A sublayer is *frozen* when its attention pattern, its routing and its norms' denominators are held as on
the prompt, and its activation function is replaced by its tangent there. It is then affine: a *transpose*
takes a reading of what it writes to a reading of its input, and a *constant* is what is read at zero input.
Gradients come in pairs along the first axis: the unmodified model's, and then the frozen model's.
"""
