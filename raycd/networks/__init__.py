"""The trainable change models. Tensors in, tensors out."""
