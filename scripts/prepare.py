import sys
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Data, Number, Preparing, given


def prepare(
    *, data: Data, out: Path, vocabulary: Number | None = None, reading: Preparing = Preparing()
) -> Report:
    """Turn text into a corpus. After a kill, the same command carries on.

    Under a launcher the ranks share the files.

    Args:
        out: a new folder, for the corpus
        vocabulary: the size of the BPE to train (default: 4096)
    """
    import training
    from prism_scripts.views.layout import lines_view
    from training.data.preparing.prepare import corpus_lines
    from training.data.readers.origins import named_paths

    options = reading.options() | given(vocabulary=vocabulary)
    corpus = training.prepare(named_paths(data), out, all_ranks=True, **options)
    return Report(corpus.manifest["summary"], lines_view(corpus_lines(corpus)))


if __name__ == "__main__":
    sys.exit(run_command(prepare))
