"""The trained model: its trees, its file and its predictions."""
