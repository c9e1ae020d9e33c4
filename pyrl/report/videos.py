"""Chooses the successes and failures that a page shows, within a budget of bytes."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyrl.report.evaluations import Evaluation, Film
from pyrl.report.runs import Run

PER_OUTCOME = 2


class Video(NamedTuple):
    film: Film
    evaluation: Evaluation
    content: bytes


def choose_videos(runs: Sequence[Run], budget: int) -> tuple[list[list[Video]], int]:
    """Each run's videos, and how many did not fit. Runs take turns, so that the first cannot use up all."""
    chosen: list[list[Video]] = [[] for _ in runs]
    left_out = 0
    for turn in itertools.zip_longest(*map(_candidates, runs)):
        for videos, candidate in zip(chosen, turn, strict=True):
            if candidate is None:
                continue
            film, evaluation = candidate
            try:
                content = film.path.read_bytes() if film.path.stat().st_size <= budget else None
            except OSError:
                # A live run replaces the files of an evaluation that it makes again.
                continue
            if content is None:
                left_out += 1
            # Pages are passed around, so a link named like a video must not bring another file along.
            elif content[4:8] == b"ftyp":
                videos.append(Video(film, evaluation, content))
                budget -= len(content)
    return [sorted(videos, key=lambda video: not video.film.succeeded) for videos in chosen], left_out


def _candidates(run: Run) -> Iterator[tuple[Film, Evaluation]]:
    """The newest of each outcome, a success and a failure before the second of either."""
    counts: Counter[bool | None] = Counter()
    ranked = []
    for evaluation in sorted(run.evaluations, key=lambda e: (-e.step, e.during_training)):
        for film in evaluation.films():
            counts[film.succeeded] += 1
            if counts[film.succeeded] <= PER_OUTCOME and film.path.is_file():
                ranked.append((counts[film.succeeded], film, evaluation))
    return ((film, evaluation) for _, film, evaluation in sorted(ranked, key=lambda entry: entry[0]))
