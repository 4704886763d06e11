import os
from pathlib import Path

import pytest

RECORDS = Path(__file__).with_name("recorded")


@pytest.fixture
def promised():
    """`promised(name, facts)` holds facts about the interface to their record.

    With PRISM_RECORD=1, new facts are added to it. Nothing here ever takes one out.
    """

    def check(name, facts):
        path, facts = RECORDS / f"{name}.txt", set(facts)
        recorded = set(path.read_text().splitlines()) if path.exists() else set()
        # No program breaks when a flag or a field that it had to give may be left out.
        relaxed = {fact.removesuffix("optional") + "required" for fact in facts}
        relaxed |= {fact.replace(" takes ", " needs ") for fact in facts}
        # A key that was null in the example is recorded with no type, so only the key is promised.
        relaxed |= {fact.partition(": ")[0] for fact in facts}
        broken = sorted(recorded - facts - relaxed)
        assert not broken, "Users' programs rely on these:\n" + "\n".join(broken)
        if os.environ.get("PRISM_RECORD"):
            path.write_text("".join(f"{fact}\n" for fact in sorted(facts | recorded)))

    return check
