"""What the writers of LeRobot and RLDS share. Workers write the episodes, and one process then joins them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyrl.data.data_sets.data_set import Columns, OpenEpisode
from pyrl.data.data_sets.exported import ABOUT, STATES, VERSION, arrays_path, count_cameras, split_cameras
from pyrl.data.data_sets.selection import Selected
from pyrl.errors import InputError
from pyrl.spaces import ArraySpec
from pyrl.utils.files import atomic_path, write_text

# What a worker tells of an episode, as plain data: `index`, `steps`, and what `finish` needs.
Report = dict[str, Any]


class Exporter(ABC):
    """The set grows in `folder`. What only `finish` reads lies beside that, in `parts`."""

    # Whether the format has a place for the observation after the last step.
    keeps_final_obs: bool

    def __init__(self, selected: Selected, name: str, fps: float) -> None:
        self.selected, self.name, self.fps = selected, name, fps
        self.has_success = "success" in selected.columns or selected.open(0, ()).success is not None
        # The export's entries of the observation, those of them that are pictures, and what each is cut from.
        self.obs: dict[str, ArraySpec] = {}
        self.cameras: set[str] = set()
        self._cuts: dict[str, list[str]] = {}
        for key, entry in selected.obs.items():
            count = count_cameras(key, entry)
            stem = self.entry_name(key, is_camera=count > 0)
            self._cuts[key] = names = [f"{stem}_{n}" for n in range(count)] if count > 1 else [stem]
            if taken := self.obs.keys() & set(names):
                raise InputError(
                    f"Two entries of {selected.path} would be named {min(taken)}. Use --keys-map."
                )
            if count:
                self.cameras.update(names)
                entry = ArraySpec(split_cameras(np.empty((0, *entry.shape), np.uint8))[0].shape[1:], "uint8")
            self.obs |= dict.fromkeys(names, entry)

    def place(self, parts: Path) -> None:
        self.parts, self.folder = parts, parts / "set"

    @abstractmethod
    def entry_name(self, key: str, is_camera: bool) -> str: ...

    @abstractmethod
    def write(self, index: int, episode: OpenEpisode) -> Report:
        """The episode's observations have the export's names. The result is added to its report."""

    @abstractmethod
    def part_files(self, index: int) -> list[Path]:
        """Those that `write` has made."""

    @abstractmethod
    def finish(self, reports: Sequence[Report]) -> None:
        """It may be interrupted and called again, so it leaves the workers' files as they are."""

    def export_episode(self, index: int) -> Report:
        """One whose report is there already is not written again."""
        if (path := self.parts / f"{index}.json").exists():
            return json.loads(path.read_bytes())
        episode = self.selected.open(index)
        report: Report = {"index": index, "steps": episode.steps}
        if episode.steps:
            largest = [np.zeros(self.selected.action.shape)]
            renamed = replace(
                episode, pieces=self._pieces(episode, largest), final=self.renamed(episode.final)
            )
            report |= self.write(index, renamed)
            arrays = {} if self.keeps_final_obs else dict(episode.final)
            arrays |= {} if episode.states is None else {STATES: episode.states}
            if arrays:
                with atomic_path(self.parts / f"{index}.npz") as partial:
                    np.savez_compressed(partial, **arrays)
            start = {
                "seed": episode.seed,
                "reset_options": dict(episode.reset_options),
                "arrays": list(arrays),
            }
            report["bytes"] = sum(part.stat().st_size for part in self.part_files(index))
            report |= {
                "largest_action": np.max(largest, 0).tolist(),
                "start": {"steps": episode.steps, **start},
            }
        write_text(path, json.dumps(report))
        return report

    def write_about(self, reports: Sequence[Report]) -> None:
        for number, report in enumerate(reports):
            if report["start"]["arrays"]:
                self.adopt(self.parts / f"{report['index']}.npz", arrays_path(self.folder, number))
        about = {
            "version": VERSION,
            "spec": self.selected.spec([report["largest_action"] for report in reports]).to_dict(),
            "fps": self.selected.source.fps if self.keeps_final_obs else self.fps,
            "has_final_obs": self.selected.source.has_final_obs,
            "parts": self._cuts,
            "episodes": [report["start"] for report in reports],
        }
        write_text(self.folder / ABOUT, json.dumps(about))

    def adopt(self, part: Path, path: Path) -> None:
        """Move a worker's file into the set, unless an interrupted attempt has."""
        if part.exists() or not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            part.replace(path)

    def _pieces(self, episode: OpenEpisode, largest: list[Any]) -> Iterator[Columns]:
        steps = 0
        for piece in episode.pieces:
            largest.append(np.abs(piece["actions"]).max(0))
            numbers = steps + np.arange(len(piece["actions"]))
            steps += len(numbers)
            if self.has_success and "success" not in piece:
                piece["success"] = (numbers == episode.steps - 1) & bool(episode.success)
            yield self.renamed(piece)

    def renamed(self, piece: Columns) -> Columns:
        """With the observation under the export's names."""
        renamed: Columns = {}
        for name, values in piece.items():
            names = self._cuts[name[4:]] if name.startswith("obs/") else [name]
            renamed |= zip(
                names, split_cameras(values) if names[0] in self.cameras else [values], strict=True
            )
        return renamed
