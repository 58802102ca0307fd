import re
import zlib


def room(person: str) -> int:
    """Gives the number of a person's room.

    Args:
        person: The first name.
    """
    return 100 + zlib.crc32(person.encode()) % 900


def right_room(completions: list, person: list[str], **_: object) -> list[float]:
    """1 if the model's last words name the room, and no other number."""
    scores = []
    for turns, name in zip(completions, person, strict=True):
        said = turns[-1]["content"] if turns[-1]["role"] == "assistant" else ""
        scores.append(float(re.findall(r"\d+", said) == [str(room(name))]))
    return scores
