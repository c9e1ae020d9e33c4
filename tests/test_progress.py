import io

from rich.console import Console

from pyrl.utils import progress


def test_a_narrow_terminal_cuts_the_note_and_not_the_step_count(monkeypatch):
    screen = io.StringIO()
    console = Console(
        file=screen, force_terminal=True, width=80, color_system=None, _environ={"TERM": "xterm"}
    )
    monkeypatch.setattr(progress, "console", lambda: console)
    with progress.progress_bar("Training", 25_000_000) as bar:
        bar.advance(12_345_678, "success 0.50  reward 12.3  " * 4)
    assert any("Training" in line and "12345678/25000000" in line for line in screen.getvalue().splitlines())
