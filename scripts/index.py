import sys
from functools import partial
from typing import Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Data, Reading, Run, Several, Whole


def index(
    run: Run,
    /,
    *,
    data: Data | None = None,
    add: Several | None = None,
    drop_added: bool = False,
    budget: str | None = None,
    code_bytes: Whole | None = None,
    shards: Several | None = None,
    batch_rows: Whole | None = None,
    dry_run: bool = False,
    reading: Reading = Reading(),
) -> Report:
    """Index the tokens that a run trained on. Any other text is indexed as evidence.

    Under a launcher the ranks share the work. The same command resumes it.

    Args:
        add: add this text to the index
        drop_added: rebuild, and delete added text
        budget: the most bytes for the index, such as 2GB
        code_bytes: more give more exact scores (default: 16 or 24)
        shards: spread the lists over these folders, on several disks
        batch_rows: sequences in each pass of the model
        dry_run: estimate the size, and stop
    """
    import prism.run
    from attribution import build_index
    from prism_scripts.views.sources import index_view
    from training.data.preparing.prepare import corpus_for_run
    from training.data.readers.origins import named_paths

    def corpus_of(paths: list[str] | None) -> Any:
        """Prepared only once the index asks for it."""
        if paths is None:
            return None
        return partial(corpus_for_run, prism.run.Run(run), named_paths(paths), reading.options())

    summary = build_index(
        run,
        data=corpus_of(data),
        add=corpus_of(add),
        drop_added=drop_added,
        budget=budget,
        code_bytes=code_bytes,
        shards=shards or [],
        batch_rows=batch_rows,
        dry_run=dry_run,
    )
    return Report(summary, index_view(summary))


if __name__ == "__main__":
    sys.exit(run_command(index))
