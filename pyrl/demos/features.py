"""Puts a frozen encoder's features in place of the demonstrations' images, once, in the cache."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from pyrl.data.formats.contents import DemoFile
from pyrl.data.formats.reading import read_episodes
from pyrl.data.formats.writing import Episode, write_demos
from pyrl.demos.cache import cache_path, digest, make_once
from pyrl.networks.pretrained import PretrainedEncoder
from pyrl.spaces import Array, ArraySpec, EnvSpec
from pyrl.utils.progress import progress_bar
from pyrl.utils.pulse import pulse

_IMAGES_A_PASS = 32


def with_features(
    files: Sequence[DemoFile], spec: EnvSpec, encoders: Sequence[PretrainedEncoder]
) -> tuple[list[Path], EnvSpec]:
    """The files to read instead, and what they observe."""
    obs, weights = dict(spec.obs), hashlib.blake2b()
    for encoder in encoders:
        images = obs.pop(encoder.source)
        features = _encode(encoder, np.zeros((1, *images.shape), images.dtype))
        obs[encoder.feature_key] = ArraySpec(features.shape[1:], features.dtype.name)
        for tensor in encoder.backbone.state_dict().values():
            weights.update(tensor.cpu().numpy().tobytes())
    encoded = replace(spec, obs=obs)

    def episodes(file: DemoFile) -> Iterator[Episode]:
        with progress_bar(f"Encoding {file.path.name}", file.steps) as bar:
            for episode in read_episodes(file, spec.obs):
                features = {each.feature_key: _encode(each, episode.obs[each.source]) for each in encoders}
                yield replace(episode, obs={key: (episode.obs | features)[key] for key in obs})
                bar.advance(len(episode.actions))

    def write(file: DemoFile, output: Path) -> None:
        write_demos(output, encoded, episodes(file), f"features of {file.path.name}")

    made = (weights.hexdigest(), [each.image_size for each in encoders], obs)
    paths = (
        cache_path(
            f"{file.path.stem}-features",
            digest(repr((file.path, file.stamp, file.obs, [e.group for e in file.episodes], made))),
        )
        for file in files
    )
    return [make_once(path, partial(write, file)) for path, file in zip(paths, files, strict=True)], encoded


@torch.no_grad()
def _encode(encoder: PretrainedEncoder, images: Array) -> Array:
    parts = []
    for part in torch.from_numpy(images).split(_IMAGES_A_PASS):
        pulse.beat()
        parts.append(encoder.features({encoder.source: part.to(encoder.mean.device)}).cpu())
    return torch.cat(parts).numpy()
