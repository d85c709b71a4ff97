"""The pool's bookkeeping alone, at the sizes of real models. No tensor is allocated."""
