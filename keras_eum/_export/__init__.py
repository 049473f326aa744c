"""`export_saved_model`: a SavedModel that needs only TensorFlow."""
