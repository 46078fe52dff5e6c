"""The phases that `pipeline`, `finetuning` and `compressing` put in order."""
