"""Export to a SavedModel. The public name is `keras_eum.export_saved_model`."""
