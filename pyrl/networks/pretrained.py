"""Pretrained ResNet and DINOv2 image encoders, from the Hugging Face hub or from a folder."""

import importlib.util
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyrl.config.schema import PositiveCount, invalid
from pyrl.networks.inputs import TensorObs, blank_obs, channels_first, entry
from pyrl.networks.resnet import PoolFeatures, Pooling
from pyrl.networks.weights import load_weights
from pyrl.registry import NETWORKS
from pyrl.spaces import EnvSpec

_MODELS = ("resnet", "dinov2")
# Both were trained on colours that are standardised by ImageNet's statistics.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ARCHITECTURE = "pretrained_architecture"

_stored: ContextVar[Mapping[str, Any] | None] = ContextVar("weights", default=None)


@contextmanager
def architectures_from(weights: Any) -> Iterator[None]:
    """For a network that is about to get these `weights`: it needs neither the hub nor the folder."""
    before = _stored.set(weights if isinstance(weights, Mapping) else None)
    try:
        yield
    finally:
        _stored.reset(before)


@NETWORKS.register_module()
class PretrainedEncoder(nn.Module):
    """One backbone sees each camera's colours in turn. The pooling after it is always trained."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        pretrained: str,
        frozen: bool = True,
        image_size: tuple[PositiveCount, PositiveCount] | None = None,
        pooling: Pooling = "keypoints",
        out_feature_size: PositiveCount = 128,
        *,
        spec: EnvSpec,
    ) -> None:
        super().__init__()
        shape = spec.obs["rgb"].shape if "rgb" in spec.obs else ()
        if len(shape) != 3 or shape[0] % 3:
            raise invalid(
                "type", "is 'PretrainedEncoder', but no colour image is observed. Use obs_mode='rgbd'."
            )
        self.frozen = frozen
        # The entry of the observation that it reads.
        self.source = "rgb"
        self.backbone, described = _load(pretrained)
        self.backbone.requires_grad_(not frozen).eval()
        self._patch = self.backbone.config.patch_size if self.backbone.config.model_type == "dinov2" else 0
        step = self._patch or 1
        self.image_size = tuple(max(step, side // step * step) for side in image_size or shape[1:])
        self.register_buffer(_ARCHITECTURE, described)
        for name, values in (("mean", _MEAN), ("std", _STD)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)
        with torch.no_grad():
            self.pool = PoolFeatures(self.features(blank_obs(spec, 1)).shape[1:], pooling, out_feature_size)
        self.num_tokens = self.pool.num_tokens

    @property
    def feature_key(self) -> str:
        """Where an observation may hold `features`, in place of the images."""
        return f"{self.source}.features"

    def reads(self, key: str) -> bool:
        return key == "rgb"

    def train(self, mode: bool = True) -> "PretrainedEncoder":
        """BatchNorm keeps its pretrained statistics, which a batch of near-equal frames would spoil."""
        super().train(mode)
        self.backbone.eval()
        return self

    def features(self, obs: TensorObs) -> Tensor:
        """(B, cameras, channels, H, W). A frozen backbone's are in 16 bits, as they are stored."""
        images = channels_first(entry(obs, self.source, "PretrainedEncoder")).unflatten(1, (-1, 3))
        pixels = (images.flatten(0, 1).to(self.mean.dtype) - self.mean) / self.std
        if pixels.shape[2:] != self.image_size:
            pixels = functional.interpolate(pixels, self.image_size, mode="bilinear")
        maps = self.backbone(pixel_values=pixels).last_hidden_state
        if self._patch:
            # The first token is the class token.
            maps = maps[:, 1:].transpose(1, 2).unflatten(2, [side // self._patch for side in self.image_size])
        maps = maps.unflatten(0, (-1, images.shape[1]))
        return maps.half() if self.frozen else maps

    def forward(self, obs: TensorObs) -> Tensor:
        return self.pool(obs[self.feature_key] if self.feature_key in obs else self.features(obs))


def _load(name: str) -> tuple[Any, Tensor]:
    """The model, and its name and architecture as JSON bytes, which a checkpoint keeps among the weights."""
    if importlib.util.find_spec("transformers") is None:
        raise invalid(
            "pretrained", "needs transformers, which is not installed. Install pyrl's pretrained extra."
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    weights = _stored.get() or {}
    for key, stored in weights.items():
        if str(key).endswith(_ARCHITECTURE):
            described = json.loads(stored.numpy().tobytes())
            if described["name"] == name and described["config"]["model_type"] in _MODELS:
                config = transformers.AutoConfig.for_model(**described["config"])
                model, prefix = transformers.AutoModel.from_config(config), key.removesuffix(_ARCHITECTURE)
                # Also for an encoder that the checkpoint will not fill, such as a new critic's.
                own = {part: weights.get(f"{prefix}backbone.{part}") for part in model.state_dict()}
                if all(isinstance(value, Tensor) for value in own.values()):
                    load_weights(model, own, f"the encoder {name}")
                    return model, stored.clone()
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if config.model_type not in _MODELS:
            raise invalid(
                "pretrained", f"is {name!r}, a {config.model_type} model. Name a ResNet or a DINOv2."
            )
        model, loaded = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise invalid(
            "pretrained",
            f"is {name!r}, whose weights cannot be loaded: {str(error).splitlines()[0]:.300} Give a name on "
            "the Hugging Face hub, such as 'microsoft/resnet-18', or a folder with its config.json and "
            "model.safetensors.",
        ) from error
    # transformers would quietly start those at random.
    if missing := sorted(key for key in loaded["missing_keys"] if "num_batches_tracked" not in key):
        raise invalid("pretrained", f"is {name!r}, whose weights lack {missing[0]}. Download it again.")
    # The names of a thousand classes are of no use here.
    kept = {key: value for key, value in config.to_dict().items() if key not in ("id2label", "label2id")}
    text = json.dumps({"name": name, "config": kept}, sort_keys=True)
    return model, torch.tensor(list(text.encode()), dtype=torch.uint8)
