import sys

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Data, Reading, Run, Whole


def scan(
    run: Run, /, *, top: Whole = 20, data: Data | None = None, reading: Reading = Reading()
) -> Report:
    """Find planted behaviours and wrong answers among a run's records, with no query.

    With --data it scans other records, in place of the run's own.

    Args:
        top: how many records to list
    """
    import attribution
    from prism_scripts.views.sources import scan_view
    from training.data.preparing.prepare import flagged_corpus

    with flagged_corpus(run, data, reading.options()) as corpus:
        result = attribution.scan(run, top=top, data=corpus)
    return Report(result, scan_view(result))


if __name__ == "__main__":
    sys.exit(run_command(scan))
