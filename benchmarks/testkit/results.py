"""Reading what a study wrote."""

import csv


def rows(path, **wanted):
    runs = csv.DictReader(path.read_text("utf-8-sig").splitlines())
    return [run for run in runs if wanted.items() <= run.items()]
