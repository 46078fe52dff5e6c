"""`timm:NAME` and `timm:NAME.TAG`: any model in timm's registry."""

from typing import Any

import timm
from torch import nn

from amc.envs.adapters.named import NamedAdapter, unknown_model


class TimmAdapter(NamedAdapter):
    any_channels = True

    def __init__(self, name: str) -> None:
        self.name, _, tag = name.partition(".")
        # Only the registry is consulted: create_model would also follow hub and local paths.
        if not timm.is_model(self.name):
            raise unknown_model(f"timm:{name}", self.names())
        try:
            config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:
            tagged = timm.list_pretrained(f"{self.name}.*") or [self.name]
            raise unknown_model(f"timm:{name}", [f"timm:{n}" for n in tagged]) from None
        tag = tag or config.tag or ""
        self.model = f"timm:{self.name}.{tag}".rstrip(".")
        self.num_classes, self.published = config.num_classes, bool(config.has_weights)
        self._fixed_size = config.input_size[1:] if config.fixed_input_size else None
        vars(self).update(timm.data.resolve_data_config(pretrained_cfg=config.to_dict()))

    @staticmethod
    def names() -> list[str]:
        return [f"timm:{name}" for name in timm.list_models()]

    def create(self, num_classes: int, pretrained: bool) -> nn.Module:
        assert self.input_size is not None
        channels, *size = self.input_size
        options: dict[str, Any] = {"num_classes": num_classes, "in_chans": channels}
        if self._fixed_size and tuple(size) != tuple(self._fixed_size):
            options["img_size"] = size[0] if size[0] == size[1] else tuple(size)
        return timm.create_model(self.model.removeprefix("timm:"), pretrained, **options)
