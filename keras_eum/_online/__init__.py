"""The online algorithm on plain tensors, which `layers.OMMA` and exports both drive."""
