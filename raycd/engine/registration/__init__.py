"""`raycd align`: co-registration of one image, without a cube."""
