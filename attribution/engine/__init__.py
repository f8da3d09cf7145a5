"""The mathematics of docs/method.md, as functions of tensors, written once for every family and basis.

Nothing here knows of labels, numpy or the memory budget. A *depth* counts sublayers: `x_l` is at depth `2l`.
"""
