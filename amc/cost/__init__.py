"""FLOPs and parameters: counted on a model, and predicted from widths."""
