from types import SimpleNamespace

from segcore.config.parsing import build_config
from segcore.render import terminal
from segcore.training.schedule import Schedule


def test_remaining_time_accounts_for_resuming_and_larger_crops(monkeypatch, capsys):
    # The schedule has 70 steps with a crop of 128, and then 30 steps with a crop of 192.
    schedule = Schedule(build_config({"steps": 100, "crop": 192}), train_image_count=10)
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=iter([500, 540]).__next__))

    with terminal.show_progress("Training", 100, schedule.count_crop_pixels) as update_progress:
        update_progress(50)
        update_progress(60)

    expected_seconds = 10 * 4 + 30 * 9  # A step takes 4 seconds with the small crop, and so 9 with the large one.
    assert capsys.readouterr().err == f"Training 60/100, {terminal.format_duration(expected_seconds)} left\n"
