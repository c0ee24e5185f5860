from types import SimpleNamespace

from modelyard.cli.render import batches
from modelyard.cli.render.tables import print_batches
from modelyard.schemas.batches import Batch


def batch(note, status="in_progress"):
    return Batch(
        id="batch_1",
        endpoint="/v1/chat/completions",
        input_file_id="file_1",
        completion_window="24h",
        status=status,
        created_at=0,
        expires_at=1,
        request_counts={"total": 1, "completed": 0, "failed": 0},
        usage={"input_tokens": 0, "output_tokens": 0},
        metadata={},
        note=note,
    )


def test_batch_run_prints_the_note_each_time_it_changes(capsys, monkeypatch):
    monkeypatch.setattr(batches, "_POLL_SECONDS", 0)
    polls = iter([*map(batch, ("one", "two", None, "two")), batch(None, "completed")])
    connection = SimpleNamespace(persist=lambda call: next(polls))

    batches.follow_batch(connection, batch("one"))

    assert capsys.readouterr().err.split() == ["one", "two", "two"]


def test_batch_list_shows_the_note(capsys):
    print_batches([batch("Waiting for a suite.")])

    assert "Waiting for a suite." in capsys.readouterr().out
