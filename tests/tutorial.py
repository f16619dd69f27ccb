"""Stands in for the tutorial's pathologist, who knows the synthetic slide's true cells.

`python -m tests.tutorial PROJECT` corrects the review fields of the demo's project.
"""

import sys

import numpy as np
import shapely

from qpcells.core.regions import has_class
from qpcells.evaluation.matching import match_points
from qpcells.projects.project import project_file
from qpcells.slides.synthetic import render_section
from qpcells.workflows.demo import SIZE_PX
from tests.support import Study


def correct_fields(study):
    _, xy, names = render_section(*SIZE_PX)
    fields = shapely.union_all([a.shape for a in study.annotations() if has_class(a, "Review")])
    found = study.index().xy_px
    match = match_points(xy, found, 6)
    spurious = shapely.contains_xy(fields, *found.T)
    spurious[match.prediction_index] = False
    study.delete(spurious)
    for name in sorted(set(names)):
        true, found = xy[np.array(names) == name], study.index().xy_px
        match = match_points(true, found, 6)
        seen = shapely.contains_xy(fields, *found[match.prediction_index].T)
        study.reclassify(match.prediction_index[seen], name)
        missed = np.delete(true, match.label_index, axis=0)
        if len(missed := missed[shapely.contains_xy(fields, *missed.T)]):
            study.click(missed, name)
    study.mark_reviewed(lambda annotation: has_class(annotation, "Review"))


if __name__ == "__main__":
    correct_fields(Study(project_file(sys.argv[1])))
