"""Co-registration. Tensors in, tensors out."""
